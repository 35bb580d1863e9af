# Monte Carlo tree search, with a number as a step. The paths of each tree are the training data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 4

data:
  train: environments/sequences.jsonl
  validation: environments/sequences_held_out.jsonl
  chat: false

environment:
  function: tree_search
  arguments:
    iterations: 12
    separator: ","
    should_stop: environments/sequences.py:is_solved

reward:
  function: environments/sequences.py:score

validation:
  temperature: 1  # A search needs replies that differ.

sampling:
  max_tokens: 20

batch:
  prompts: 2
  group_size: 2

optimizer:
  learning_rate: 2e-5
