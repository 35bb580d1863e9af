# Sandboxes for the fleet's training jobs: docker compose -f compose.yaml -f compose.sandbox.yaml run train coding
# Only the service `sandboxes` gets a changed profile. It has no GPU, no keys, no runs and no capability.
x-uses-sandboxes: &uses-sandboxes
  environment: {BATON_SANDBOX_SOCKET: /home/baton/sandboxes/socket}
  volumes: ["sandboxes:/home/baton/sandboxes"]
  depends_on:
    sandboxes: {condition: service_healthy}

services:
  sandboxes:
    image: ${SANDBOX_IMAGE:-baton-rl}
    pull_policy: never
    init: true
    restart: unless-stopped
    entrypoint: [baton-train]
    command: [--sandboxes, /home/baton/sandboxes/socket]
    volumes:
      - sandboxes:/home/baton/sandboxes
      - ${PROJECT:-../examples}:/home/baton/project:ro
    networks: [sandboxes]  # pip needs a network, and the other services must not be on it.
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
      - seccomp=./sandbox-seccomp.json
      # Docker's AppArmor profile forbids every mount, and the kernel gives no new /proc where parts of it are covered.
      - apparmor=unconfined
      - systempaths=unconfined
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.socket(socket.AF_UNIX).connect('sandboxes/socket')"]
      interval: 5s
      start_period: 30m

  train: *uses-sandboxes
  baton: *uses-sandboxes

networks:
  sandboxes:

volumes:
  sandboxes:
