# A small model learns reasoning-gym's needle_haystack task behind a few-shot prompt. It runs on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16
max_staleness: 1

data:
  train: reasoning_gym/train.jsonl
  validation: reasoning_gym/held_out.jsonl
  prompt_template: reasoning_gym/prompt.jinja

reward:
  function: reasoning_gym/reward.py:score
  workers: 1

sampling:
  max_tokens: 8

batch:
  prompts: 8
  group_size: 8

optimizer:
  learning_rate: 2e-5

trainer:
  ranks: 2

rollout:
  max_model_len: 512
