# A small model learns to write one-line functions. Each response runs against the row's tests in a sandbox.
# It needs bubblewrap, and no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16

data:
  train: coding/train.jsonl
  validation: coding/held_out.jsonl

reward:
  function: code

sampling:
  max_tokens: 32

batch:
  prompts: 4
  group_size: 8

optimizer:
  learning_rate: 2e-5

rollout:
  max_model_len: 256
