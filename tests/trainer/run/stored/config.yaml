batch:
  group_size: 2
  max_logprob_gap: 1
  prompts: 2
data:
  train: train.jsonl
  validation: held_out.jsonl
loss:
  clip_dual: 5
  function: gspo
model: base
reward:
  function: reward.py:score
  workers: 1
rollout:
  dtype: float32
  engine: transformers
sampling:
  max_tokens: 4
steps: 2
trainer:
  dtype: float32
  lora:
    rank: 1
    targets:
    - q_proj
validation:
  show: 1
