# LoRA on one 24 GB GPU, which the replica and the trainer share.
# baton train lora --dry-run --gpus 1 --gpu-memory 24
model: Qwen/Qwen3-1.7B
steps: 200
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: openai/gsm8k:main@train
  validation: openai/gsm8k:main@test
  prompt_key: question
  prompt_template: "{{ content }}\nReason step by step, and put the final answer in \\boxed{}."
  chat_template_arguments: {enable_thinking: false}

reward: {function: math}
sampling: {max_tokens: 512}
batch: {prompts: 16, group_size: 8}
# The reference is the policy with its adapter off, so it costs no memory.
kl: {coefficient: 0.001}
optimizer: {learning_rate: 2e-5}
rollout: {max_model_len: 1024}
trainer:
  lora: {rank: 16}
validation: {every: 25, limit: 256}
checkpoint: {every: 25}
