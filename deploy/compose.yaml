# One GPU node. Settings come from .env, and all have defaults; see docs/deployment.md.
name: baton

x-keys: &keys
  BATON_API_KEY_FILE: /home/baton/keys/api_key
  BATON_CONTROL_KEY_FILE: /home/baton/keys/control_key
  # A service restarts when its environment changes, and so when you set another key.
  BATON_API_KEY: ${BATON_API_KEY:-}
  BATON_CONTROL_KEY: ${BATON_CONTROL_KEY:-}

x-service: &service
  image: baton-rl
  pull_policy: never  # The coordinator's entry builds it.
  init: true
  restart: unless-stopped
  environment: *keys
  volumes: ["keys:/home/baton/keys:ro"]
  depends_on: &after-keys
    keys: {condition: service_completed_successfully}
  logging: {driver: local}  # It rotates, and there is a line for every request.

x-with-files: &with-files
  <<: *service
  volumes:
    - keys:/home/baton/keys:ro
    - cache:/home/baton/.cache
    - sockets:/home/baton/sockets
    - ${RUNS:-runs}:/home/baton/runs
    - ${PROJECT:-../examples}:/home/baton/project:ro

# Each GPU service sees every GPU and takes its own by setting. With the host's IPC namespace, which
# also brings its shared memory, and one NCCL host id, NCCL can use NVLink between the containers.
x-gpu-service: &gpu-service
  <<: *with-files
  ipc: host
  ulimits: {memlock: -1}
  stop_grace_period: 30s
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

x-gpu-environment: &gpu-environment
  <<: *keys
  HF_TOKEN: ${HF_TOKEN:-}
  # The trainer hands the replicas its memory over a socket in this volume.
  BATON_SOCKET_DIR: /home/baton/sockets
  NCCL_HOSTID: baton
  # cuMem hands memory over by sockets that do not leave a container's network namespace.
  NCCL_CUMEM_ENABLE: "0"
  NCCL_CUMEM_HOST_ENABLE: "0"

x-probe: &probe "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1], timeout=5)"
x-health: &health {interval: 5s, timeout: 10s, retries: 6, start_period: 30m}

services:
  # It writes the keys for the others, and says how to read them.
  keys:
    image: baton-rl
    pull_policy: never
    entrypoint: [baton-keys]
    network_mode: none
    environment: *keys
    volumes: ["keys:/home/baton/keys"]

  coordinator:
    <<: *service
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: coordinator --grpc=0.0.0.0:7000 --http=0.0.0.0:8001
    ports: ["127.0.0.1:${COORDINATOR_PORT:-7000}:7000"]
    healthcheck: {<<: *health, test: [CMD, python, -c, *probe, "http://127.0.0.1:8001/health"]}

  balancer:
    <<: *service
    command: >-
      balancer --coordinator=coordinator:7000 --tool-parser=${TOOL_PARSER:-auto}
      --http=0.0.0.0:8000 --grpc=0.0.0.0:7001 --advertise=balancer
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000", "127.0.0.1:${GRPC_PORT:-7001}:7001"]
    healthcheck: {<<: *health, test: [CMD, python, -c, *probe, "http://127.0.0.1:8000/health"]}

  # One service, because scaled services would all get the same GPUs. Its replicas' ports count up.
  rollout:
    <<: *gpu-service
    command: >-
      rollout --coordinator=coordinator:7000 --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --replicas=${ROLLOUT_REPLICAS:-auto} --tensor-parallel-size=${ROLLOUT_TP:-1}
      --vllm=gpu_memory_utilization=${ROLLOUT_GPU_MEMORY:-0.35} ${ROLLOUT_ARGS:-}
      --grpc=0.0.0.0:7100 --http=0.0.0.0:8100 --advertise=rollout
    environment:
      <<: *gpu-environment
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_GPUS:-0}
    healthcheck: {<<: *health, test: [CMD, python, -c, *probe, "http://127.0.0.1:8100/health"]}

  trainer:
    <<: *gpu-service
    command: >-
      trainer serve --coordinator=coordinator:7000
      model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} trainer.ranks=${TRAINER_RANKS:-1} ${TRAINER_ARGS:-}
      --grpc=0.0.0.0:7003 --http=0.0.0.0:8003 --advertise=trainer
    environment:
      <<: *gpu-environment
      CUDA_VISIBLE_DEVICES: ${TRAINER_GPUS:-0}
    ports: ["127.0.0.1:${TRAINER_PORT:-7003}:7003"]
    healthcheck: {<<: *health, test: [CMD, python, -c, *probe, "http://127.0.0.1:8003/health"]}
    depends_on:  # vLLM measures free GPU memory as it starts, and the two may share a GPU.
      coordinator: {condition: service_healthy}
      rollout: {condition: service_healthy}
      balancer: {condition: service_healthy}

  # docker compose run --rm train my.yaml
  train: &job
    <<: *with-files
    profiles: [jobs]
    restart: "no"
    entrypoint: [baton-train]
    stop_grace_period: 10m  # It saves a checkpoint first.
    environment:
      <<: *keys
      HF_TOKEN: ${HF_TOKEN:-}
      COORDINATOR: coordinator:7000
    depends_on:
      trainer: {condition: service_healthy}

  # docker compose run --rm baton export runs/mine
  baton:
    <<: *job
    entrypoint: [baton]
    depends_on: *after-keys

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    depends_on: *after-keys
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - keys:/run/secrets:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.1
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./monitoring/provider.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/baton.json:ro
    environment:  # Read-only, with no accounts, and no calls home.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"

volumes:
  keys:
  cache:
  runs:
  sockets:
  metrics:
