# Qwen3-30B-A3B, a mixture of experts, on a Ray cluster of two nodes of 8 H100s that take turns.
# baton train experts_two_nodes --dry-run --gpus 16 --gpu-memory 80
model: Qwen/Qwen3-30B-A3B
steps: 300
colocate: true
slow_groups: carry  # A turn begins when a batch is whole, and the longest responses go on after it.
ray: {address: auto}

data:
  train: BytedTsinghua-SIA/DAPO-Math-17k@train
  answer_key: reward_model.ground_truth
  max_prompt_tokens: 1024
  overlong: drop

reward: {function: math, workers: 16, overlong_tokens: 4096}
sampling: {max_tokens: 16000}
batch: {prompts: 64, group_size: 8, mini_batch_prompts: 16}
filter: {equal_rewards: true}
loss: {function: gspo}  # Routing makes a token's ratio noisy.
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
# On a cluster, Baton chooses no layout.
rollout: {replicas: 4, tensor_parallel_size: 4, max_model_len: 17024}
trainer:
  ranks: 16
  expert_parallel: 8  # Tokens then travel only within a node.
  micro_batch_tokens: 20480
checkpoint: {every: 20}
