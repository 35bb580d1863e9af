# Without a GPU, on the embedded engine: docker compose -f compose.yaml -f compose.cpu.yaml up
x-image: &image
  image: baton-rl-cpu

x-without-gpus: &without-gpus
  <<: *image
  ipc: private
  shm_size: 2gb
  environment: {CUDA_VISIBLE_DEVICES: ""}

services:
  coordinator:
    <<: *image
    build: {args: {EXTRAS: vision}}
  keys: *image
  balancer: *image
  train: *image
  baton: *image
  rollout:
    <<: *without-gpus
    deploy: !reset null
  trainer:
    <<: *without-gpus
    deploy: !reset null
