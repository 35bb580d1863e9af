#!/usr/bin/env bash
# Writes the Python stubs of proto/ to baton/v1, or with --check compares them. Needs the lint tools on PATH.
set -euo pipefail
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
python -m grpc_tools.protoc -I proto \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
  proto/baton/v1/*.proto
if [ "${1:-}" = --check ]; then
  diff -r -x __init__.py -x __pycache__ "$out/baton/v1" baton/v1 || { echo "run: make stubs"; exit 1; }
else
  cp "$out"/baton/v1/* baton/v1/
fi
