# LoRA on Qwen3-4B, on one 24 GB card.
# baton train one_gpu_lora --dry-run --gpus 1 --gpu-memory 24
model: Qwen/Qwen3-4B
steps: 200

data:
  train: openai/gsm8k:main@train
  validation: openai/gsm8k:main@test
  prompt_key: question
  prompt_template: "{{ content }}\nReason step by step, and put the final answer in \\boxed{}."
  chat_template_arguments: {enable_thinking: false}
  max_prompt_tokens: 512
  overlong: drop

reward: {function: math}
sampling: {max_tokens: 1024}
batch: {prompts: 32, group_size: 8}
optimizer: {learning_rate: 1e-5, warmup_steps: 5}
rollout: {max_model_len: 1536}
trainer: {lora: {rank: 32}, micro_batch_tokens: 8192}
validation: {every: 25, limit: 256}
checkpoint: {every: 25}
