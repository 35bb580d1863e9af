# Two datasets at 3:2, each with its own environment, reward and metrics.
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 5

datasets:
  sums:
    ratio: 3
    data: {train: arithmetic/train.jsonl, validation: arithmetic/held_out.jsonl, system_prompt: Be brief.}
    environment: {function: environments/second_try.py:play, arguments: {tries: 2}}
  sequences:
    ratio: 2
    data: {train: environments/sequences.jsonl, validation: environments/sequences_held_out.jsonl, chat: false}
    reward: {function: environments/sequences.py:score}

sampling:
  max_tokens: 16

batch:
  prompts: 4
  group_size: 4
  longest_first: true

optimizer:
  learning_rate: 2e-5
