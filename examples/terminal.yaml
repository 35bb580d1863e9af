# Qwen3-4B does chores with a shell in a sandbox, and each row's command grades the folder.
# It needs bubblewrap and a GPU. The tasks only show the form of a row: put your own in their place.
model: Qwen/Qwen3-4B
steps: 20

data:
  train: terminal/train.jsonl
  validation: terminal/held_out.jsonl
  chat_template_arguments: {enable_thinking: false}

environment:
  function: terminal
  arguments: {max_turns: 8}

sandbox: {memory_megabytes: 512, disk_megabytes: 64}
sampling: {max_tokens: 512}
batch: {prompts: 8, group_size: 8}
optimizer: {learning_rate: 1e-5}
rollout: {max_model_len: 4096}
trainer: {lora: {rank: 32}}
