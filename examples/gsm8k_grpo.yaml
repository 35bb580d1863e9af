# GRPO on GSM8K with Qwen3-8B, for a node of 8 H100s.
# baton train gsm8k_grpo --dry-run --gpus 8 --gpu-memory 80
model: Qwen/Qwen3-8B
epochs: 4
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: openai/gsm8k:main@train
  validation: openai/gsm8k:main@test
  prompt_key: question
  prompt_template: "{{ content }}\nReason step by step, and put the final answer in \\boxed{}."
  chat_template_arguments: {enable_thinking: false}

reward: {function: math, workers: 16}
sampling: {max_tokens: 1024}
batch: {prompts: 128, group_size: 8, mini_batch_prompts: 32}
optimizer: {learning_rate: 1e-6, warmup_steps: 5}
rollout: {max_model_len: 2048}
trainer: {micro_batch_tokens: 16384}
validation: {every: 10}
checkpoint: {every: 20}
