#!/bin/sh
# A whole response, then a streamed one.
set -eu
url=${BATON_URL:-http://127.0.0.1:8000}

generate() {
    curl --silent --show-error --fail-with-body --no-buffer "$url/generate" \
        --header "Authorization: Bearer ${BATON_API_KEY:-}" --data "$1"
    echo
}

generate '{"request_id": "a1", "prompt": "2 + 2 =", "sampling_params": {"max_tokens": 8}}'
generate '{"messages": [{"role": "user", "content": "Hi"}], "sampling_params": {"max_tokens": 8}, "stream": true}'
