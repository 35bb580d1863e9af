# Every weight of Qwen3-1.7B, on one 24 GB card and a host of 64 GB.
# baton train one_gpu_full --dry-run --gpus 1 --gpu-memory 24
model: Qwen/Qwen3-1.7B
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
optimizer: {learning_rate: 1e-6, warmup_steps: 5}
rollout: {max_model_len: 1536}
trainer:
  # Weights, gradients and moments take 26 GB, so they stay on the host and a layer at a time comes to the GPU.
  cpu_offload: true
  micro_batch_tokens: 32768  # Each micro-batch moves every weight, so there should be few.
validation: {every: 25, limit: 256}
checkpoint: {every: 25}
