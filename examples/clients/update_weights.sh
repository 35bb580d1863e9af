#!/bin/sh
# Has the trainer publish its weights as step 7, and prints the report.
set -eu

grpcurl -plaintext -H "Authorization: Bearer ${BATON_CONTROL_KEY:-}" -d '{"global_steps": 7}' \
    "${BATON_TRAINER:-127.0.0.1:7003}" baton.v1.Trainer/UpdateWeights
