# The policy plays Nim against itself. Held-out reward is its win rate against a random player.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20

data:
  train: environments/piles.jsonl
  validation: environments/piles.jsonl
  chat: false

environment:
  function: self_play
  arguments:
    game: environments/nim.py:Nim

validation:
  samples: 32
  temperature: 1

sampling:
  max_tokens: 2

batch:
  prompts: 4
  group_size: 8

optimizer:
  learning_rate: 2e-5
