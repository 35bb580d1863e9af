#!/bin/sh
# Compose's `keys` service. It keeps each key in a file: the one that is set, or else an earlier one, or a new one.
# With the argument `show` it prints them, as lines that a shell can run.
set -eu
umask 077

keep() {
    if [ -n "$2" ]; then
        printf %s "$2" > "keys/$1"
    elif [ ! -s "keys/$1" ]; then
        python -c 'import secrets; print(secrets.token_hex(24), end="")' > "keys/$1"
    fi
}

keep api_key "${BATON_API_KEY:-}"
keep control_key "${BATON_CONTROL_KEY:-}"
chmod 644 keys/api_key  # Prometheus runs as another user.

if [ "${1:-}" = show ]; then
    python -c 'import pathlib, shlex
for name in ("api_key", "control_key"):
    print(f"export BATON_{name.upper()}=" + shlex.quote(pathlib.Path("keys", name).read_text()))'
else
    echo 'The keys are in the volume baton_keys. To use them in your shell: eval "$(docker compose run --rm -T keys show)"'
fi
