# Trains an agent that uses the `openai` package, which must be installed. Its code is not changed.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 4

data:
  train: arithmetic/train.jsonl
  validation: arithmetic/held_out.jsonl

environment:
  function: agent
  arguments:
    function: environments/my_agent.py:solve
  concurrency: 8  # Each episode is a process.

reward:
  function: arithmetic/reward.py:score

validation:
  limit: 8

sampling:
  max_tokens: 12

batch:
  prompts: 2
  group_size: 4

optimizer:
  learning_rate: 2e-5
