# GRPO on geometry diagrams, for 4 GPUs. Needs the `vision` extra.
model: Qwen/Qwen3-VL-4B-Instruct
epochs: 10
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: hiyouga/geometry3k@train
  validation: hiyouga/geometry3k@test
  prompt_key: problem
  image_key: images
  prompt_template: "{{ content }}\nReason step by step, and put the final answer in \\boxed{}."
  overlong: drop

reward: {function: math, workers: 8}
sampling: {max_tokens: 2048}
batch: {prompts: 64, group_size: 8, mini_batch_prompts: 32}
rollout: {replicas: 2, max_model_len: 4096}
trainer: {ranks: 2, micro_batch_tokens: 8192, freeze_vision: true}
validation: {every: 10}
checkpoint: {every: 20}
