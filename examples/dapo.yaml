# DAPO on 8 GPUs: a higher upper clip, only groups that disagree, and a soft limit on length.
# baton train dapo --dry-run --gpus 8 --gpu-memory 80
model: Qwen/Qwen3-4B
steps: 300
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train
  answer_key: reward_model.ground_truth
  max_prompt_tokens: 1024
  overlong: drop

reward: {function: math, workers: 16, overlong_tokens: 2048}
sampling: {max_tokens: 8192}
batch: {prompts: 128, group_size: 16, mini_batch_prompts: 32, anchor: trainer}
filter: {equal_rewards: true}
loss: {clip_low: 0.2, clip_high: 0.28, clip_dual: 10, average: token}
optimizer: {learning_rate: 1e-6, warmup_steps: 10, weight_decay: 0.1}
rollout: {max_model_len: 9216}
trainer: {micro_batch_tokens: 18432}
update: {interrupt: keep}
checkpoint: {every: 20}
