model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/tickets
epochs: 2

data:
  train: train.csv
  validation: held_out.csv
  prompt_key: message
  answer_key: team
  prompt_template: 'A customer wrote: "{{ content }}" Is this a billing, shipping or technical problem?'

reward: {function: "reward.py:score"}
sampling: {max_tokens: 10}
batch: {prompts: 4, group_size: 8}
optimizer: {learning_rate: 2e-5}
rollout: {max_model_len: 256}
