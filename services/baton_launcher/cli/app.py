"""The `baton` command's entry point. It prints a user's error as one line, and a bug as a traceback."""

import gc
import io
import os
import sys
import traceback

import typer

from baton.errors import BatonError, one_line, printable
from baton.runtime import events
from baton_launcher.cli import fleet_commands, run_commands, service_commands
from baton_launcher.deploy import lifetime

app = typer.Typer(
    help="Reinforcement learning on language models, without stopping generation for training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _group in (run_commands, fleet_commands, service_commands):
    app.add_typer(_group.commands)


def main() -> None:
    # At the default threshold of 700, the garbage collector keeps rescanning open requests and their token lists.
    gc.set_threshold(50_000)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may be unable to encode a model's output.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="baton")
    except (BatonError, ValueError, OSError) as error:
        if os.environ.get("BATON_TRACEBACK"):
            traceback.print_exc()
        for note in getattr(error, "__notes__", ()):  # The notes hold the traceback of a user's code.
            print(printable(note), file=sys.stderr)
        print(f"baton: error: {printable(one_line(error))}", file=sys.stderr)
        events.report("error", message=one_line(error))
        lifetime.exit_now(1)
    except SystemExit as end:
        lifetime.exit_now(end.code if isinstance(end.code, int) else 0)
    except Exception:
        traceback.print_exc()
        lifetime.exit_now(70)
