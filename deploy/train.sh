#!/bin/sh
# `docker compose run train CONFIG [key=value ...]`: installs the project's requirements, then trains.
# With COORDINATOR it uses that fleet, and otherwise it starts its own.
# With `--sandboxes SOCKET` it serves sandboxes that have those requirements.
set -eu

config=${1:?name a config in the project folder, as in: docker compose run train my.yaml}
shift
if [ -f "project/$config" ]; then
    config="project/$config"
fi

if [ -f project/requirements.txt ]; then
    prefix=$(mktemp -d)
    (cd project && python -m pip install --quiet --disable-pip-version-check --no-warn-script-location \
        --prefix "$prefix" --requirement requirements.txt)
    PYTHONPATH=$(echo "$prefix"/lib/python*/site-packages)
    export PYTHONPATH
fi

if [ "$config" = --sandboxes ]; then
    exec baton sandboxes "$@"
fi
if [ -n "${COORDINATOR:-}" ]; then
    set -- "coordinator=$COORDINATOR" trainer.ranks=0 "$@"
fi
exec baton train "$config" "$@"
