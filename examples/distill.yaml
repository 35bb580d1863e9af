# On-policy distillation with no reward: the 135M model learns to answer as the 360M one would. It runs on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 16

data:
  train: arithmetic/train.jsonl
  validation: arithmetic/held_out.jsonl

sampling:
  max_tokens: 16

batch:
  prompts: 8
  group_size: 4

validation:
  samples: 8

optimizer:
  learning_rate: 2e-5

rollout:
  max_model_len: 256
