# PPO with a critic on 8 GPUs. The reference shares the policy's GPUs; the critic has its own.
# baton train ppo --dry-run --gpus 8 --gpu-memory 80
model: Qwen/Qwen3-1.7B
epochs: 4
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: openai/gsm8k:main@train
  validation: openai/gsm8k:main@test
  prompt_key: question
  prompt_template: "{{ content }}\nReason step by step, and put the final answer in \\boxed{}."
  chat_template_arguments: {enable_thinking: false}

reward: {function: math, workers: 8}
sampling: {max_tokens: 1024}
batch: {prompts: 512, group_size: 1, mini_batch_prompts: 128, anchor: trainer}
advantage: {function: gae, lam: 0.95}
kl: {coefficient: 0.001, estimator: k1, into: reward}
rollout: {max_model_len: 2048}
trainer:
  micro_batch_tokens: 16384
  critic: {ranks: 2, warmup_steps: 5}
validation: {every: 10}
checkpoint: {every: 10}
