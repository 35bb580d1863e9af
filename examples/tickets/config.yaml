model: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/tickets
epochs: 5

data:
  train: train.csv
  validation: held_out.csv
  prompt_key: message
  answer_key: team
  chat: false
  prompt_template: |-
    Ticket: My order is stuck in transit. Team: shipping
    Ticket: The server is down. Team: technical
    Ticket: I paid too much. Team: billing
    Ticket: {{ content }} Team:

reward: {function: "reward.py:score"}
sampling: {max_tokens: 4, stop: "\n"}
batch: {prompts: 6, group_size: 8}
optimizer: {learning_rate: 1e-5}
rollout: {max_model_len: 256}
