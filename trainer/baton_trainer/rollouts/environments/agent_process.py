"""Runs `file.py:function` on the text of its input, and prints the result as a JSON string.

This script does not import Baton, since it starts anew for every episode.
"""

import asyncio
import inspect
import json
import os
import runpy
import sys
from pathlib import Path


def main(reference: str) -> None:
    file, _, name = reference.rpartition(":")
    prompt = sys.stdin.buffer.read().decode()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The agent's prints go to stderr, so that stdout carries only its answer.
    sys.path.insert(0, str(Path(file).parent))
    sys.argv = [file]
    result = runpy.run_path(file, run_name="agent")[name](prompt)
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    with answer:
        json.dump(None if result is None else str(result), answer)


if __name__ == "__main__":
    main(sys.argv[1])
