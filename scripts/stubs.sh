#!/usr/bin/env bash
# Writes the Python stubs of proto/ under the given folder. Needs the lint tools on PATH.
set -euo pipefail
out=$1
python -m grpc_tools.protoc -I proto \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
  proto/baton/v1/*.proto
