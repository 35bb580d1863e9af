# Qwen3-8B with responses of 16,000 tokens, on 8 H100s, in the layout that Baton chooses.
# baton train long_responses --dry-run --gpus 8 --gpu-memory 80
model: Qwen/Qwen3-8B
steps: 300
slow_groups: carry  # A step does not wait for its longest responses. A later step trains on them.

data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train
  answer_key: reward_model.ground_truth
  max_prompt_tokens: 1024
  overlong: drop

reward: {function: math, workers: 16, overlong_tokens: 4096}
sampling: {max_tokens: 16000}
batch: {prompts: 64, group_size: 8, mini_batch_prompts: 16}
filter: {equal_rewards: true}
loss: {clip_high: 0.28, clip_dual: 10}
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
rollout: {max_model_len: 17024}
trainer: {micro_batch_tokens: 20480}
update: {interrupt: keep}  # Computing 16,000 tokens again after each update would cost more than it gains.
checkpoint: {every: 20}
