# The demo: a small chat model learns to answer a sum rightly and briefly. It runs on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16
max_staleness: 1

data:
  train: arithmetic/train.jsonl
  validation: arithmetic/held_out.jsonl
  system_prompt: Be brief.

reward:
  function: arithmetic/reward.py:score
  workers: 1

sampling:
  max_tokens: 12

batch:
  prompts: 4
  group_size: 8

optimizer:
  learning_rate: 3e-5

rollout:
  max_model_len: 256
