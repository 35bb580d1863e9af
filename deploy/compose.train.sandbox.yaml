# Sandboxes for one training run: CONFIG=coding docker compose -f compose.train.yaml -f compose.train.sandbox.yaml up
services:
  sandboxes:
    extends: {file: compose.sandbox.yaml, service: sandboxes}

  run:
    environment: {BATON_SANDBOX_SOCKET: /home/baton/sandboxes/socket}
    volumes: ["sandboxes:/home/baton/sandboxes"]
    depends_on:
      sandboxes: {condition: service_healthy}

networks:
  sandboxes:

volumes:
  sandboxes:
