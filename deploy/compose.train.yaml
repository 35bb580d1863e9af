# One training run that has all of this machine's GPUs: docker compose -f deploy/compose.train.yaml up
# Unless the config sets a layout, it takes those that make a step faster.
# By default it is the demo. CONFIG names another example, or a file in PROJECT.
name: baton

services:
  keys:
    extends: {file: compose.yaml, service: keys}
    build: {context: .., dockerfile: deploy/Dockerfile}

  run:
    image: baton-rl
    pull_policy: never
    init: true
    restart: on-failure:3  # A new try resumes from the last checkpoint.
    stop_grace_period: 10m  # It saves a checkpoint first.
    entrypoint: [baton-train]
    command: >-
      ${CONFIG:-arithmetic} run_dir=runs/${RUN:-demo} listen.balancer_http=0.0.0.0:8000 ${TRAIN_ARGS:-}
    environment:
      BATON_API_KEY_FILE: /home/baton/keys/api_key
      BATON_CONTROL_KEY_FILE: /home/baton/keys/control_key
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000"]
    volumes:
      - keys:/home/baton/keys:ro
      - cache:/home/baton/.cache
      - ${RUNS:-runs}:/home/baton/runs
      - ${PROJECT:-../examples}:/home/baton/project:ro
    ipc: host
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    depends_on:
      keys: {condition: service_completed_successfully}

volumes:
  keys:
  cache:
  runs:
