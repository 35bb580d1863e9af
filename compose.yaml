# `docker compose up` serves a small model on every GPU of this machine. See docs/deployment.md.
name: baton
include:
  - path: [deploy/compose.yaml, deploy/compose.all-gpus.yaml]
