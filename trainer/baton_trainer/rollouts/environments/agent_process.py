"""Calls an agent's function on the text of this script's input, and writes its result to `BATON_RESULT` as JSON.

This script does not import Baton, since it starts anew for every episode, and perhaps in a sandbox.
"""

import asyncio
import inspect
import json
import os
import runpy
import sys
from pathlib import Path


def main(file: str, name: str, kind: str) -> None:
    prompt = sys.stdin.buffer.read().decode()
    result_file = Path(os.environ["BATON_RESULT"])
    offered = {"row": json.loads(Path(os.environ["BATON_ROW"]).read_bytes()), "folder": os.environ["BATON_FOLDER"]}
    sys.path[0] = str(Path(file).parent)
    sys.argv = [file]
    function = runpy.run_path(file, run_name="agent")[name]
    later_parameters = list(inspect.signature(function).parameters)[1:]
    result = function(prompt, **{key: value for key, value in offered.items() if key in later_parameters})
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    if kind != "reward":
        result = None if result is None else str(result)
    elif result is None or isinstance(result, str):
        sys.exit(f"{name} must return a number, or a dict with `overall`, not {result!r:.200}")
    result_file.write_text(json.dumps(result, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
