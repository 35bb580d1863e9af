# Several turns with a tool. This model seldom calls one; with a GPU, try model=Qwen/Qwen3-0.6B and longer replies.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 4

data:
  train: environments/products.jsonl
  validation: environments/products_held_out.jsonl

environment:
  function: tools
  arguments:
    tools: [environments/calculator.py:multiply]
    max_turns: 3

reward:
  function: environments/calculator.py:score

sampling:
  max_tokens: 40

batch:
  prompts: 2
  group_size: 4

optimizer:
  learning_rate: 2e-5
