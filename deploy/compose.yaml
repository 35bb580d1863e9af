# One GPU node: a coordinator, a balancer, a replica and a trainer. See docs/deployment.md.
name: baton

x-service: &service
  image: baton-rl
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped

# Each GPU service sees every GPU and takes its own by setting. With one IPC namespace and
# one NCCL host id, NCCL can then use NVLink between the containers.
x-gpu-service: &gpu-service
  <<: *service
  ipc: host
  ulimits: {memlock: -1}
  stop_grace_period: 30s
  volumes:
    - cache:/home/baton/.cache
    - runs:/home/baton/runs
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

x-gpu-environment: &gpu-environment
  NCCL_HOSTID: baton
  HF_TOKEN: ${HF_TOKEN:-}

services:
  coordinator:
    <<: *service
    command: coordinator --grpc 0.0.0.0:7000
    ports: ["127.0.0.1:7000:7000"]

  balancer:
    <<: *service
    command: >-
      balancer --coordinator coordinator:7000
      --http 0.0.0.0:8000 --grpc 0.0.0.0:7001 --advertise balancer
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:7001:7001"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m

  rollout:
    <<: *gpu-service
    command: >-
      rollout --coordinator coordinator:7000 --engine vllm
      --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --vllm=tensor_parallel_size=${ROLLOUT_TP:-1}
      --vllm=gpu_memory_utilization=${ROLLOUT_GPU_MEMORY:-0.35}
      --grpc 0.0.0.0:7002 --advertise rollout
    environment:
      <<: *gpu-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_GPUS:-0}

  trainer:
    <<: *gpu-service
    command: >-
      trainer arithmetic --coordinator coordinator:7000
      --grpc 0.0.0.0:7003 --advertise trainer
      model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      trainer.ranks=${TRAINER_RANKS:-1} trainer.attention=null
    ports: ["127.0.0.1:7003:7003"]
    environment:
      <<: *gpu-environment
      CUDA_VISIBLE_DEVICES: ${TRAINER_GPUS:-0}

volumes:
  cache:
  runs:
