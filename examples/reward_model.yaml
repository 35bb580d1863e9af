# A sequence-classification model is the reward: the policy learns to finish a sentence cheerfully.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 8

data:
  train: environments/openings.jsonl
  validation: environments/openings_held_out.jsonl
  chat: false

environment:
  function: environments/cheerful.py:play

models:  # Add `gpu: true` to give each replica a GPU.
  sentiment:
    function: classifier
    arguments: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
    replicas: 2
  original:
    function: reference
    arguments: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

validation:
  samples: 8
  temperature: 1

sampling:
  max_tokens: 12

batch:
  prompts: 4
  group_size: 8

optimizer:
  learning_rate: 2e-5
