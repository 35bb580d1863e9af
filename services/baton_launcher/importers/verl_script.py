"""Finds the overrides with which a launch script starts verl, and what else it would have done for the run."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from baton_launcher.importers import verl_keys
from baton_launcher.importers.conversion import Conversion
from baton_launcher.importers.script import UNKNOWN, Command, ScriptRun, run_script
from baton_launcher.importers.verl import read_overrides

_ENTRY_POINT = re.compile(r"[\w./]*main_(ppo|dapo)(_sync|_v0)?(\.py)?")
_OTHER_ENTRY_POINT = re.compile(r"(verl|recipe)(\.\w+)+")
# These programs may make a file that the run needs.
_PREPARING = re.compile(r"python[\d.]*|hf|huggingface-cli|wget|curl")


def read_script(path: Path, arguments: Sequence[str]) -> Conversion:
    """An argument of the form key=value overrides the script's setting. The script is given the others."""
    for_script = [word for word in arguments if "=" not in word]
    run = run_script(path, for_script)
    overrides = _overrides_of(run, path)
    others = [command for command in run.commands if not _launch_words(command)]

    guessed = [command for command in others if command.is_output_read]
    if guessed:
        # A count of a stand-in's lines shows no trace of it, but changes when the stand-in prints more.
        programs = " or ".join(sorted({command.words[0] for command in guessed}))
        overrides = _mark_changes(overrides, run_script(path, for_script, output_lines=2), programs)
    overrides = _with_hub_names(overrides, others)

    conversion = read_overrides([*overrides, *(word for word in arguments if "=" in word)])
    for command in others:
        shown = shlex.join(command.words)[:200]
        if command.is_output_read:
            conversion.remarks.append(f"check what the script takes from the output of `{shown}`, which was not run")
        elif _PREPARING.fullmatch(command.words[0]):
            conversion.remarks.append(f"not run: `{shown}`; run it yourself if it makes the model or the data")
    return conversion


def _launch_words(command: Command) -> list[str]:
    """Returns the words after verl's main module. A whole command may be one word, as after `srun bash -c`."""
    for index, word in enumerate(command.words):
        if _ENTRY_POINT.fullmatch(word):
            return command.words[index + 1 :]
        if any(_ENTRY_POINT.fullmatch(part) for part in word.split()):
            return _launch_words(Command(shlex.split(word.replace("\\\n", " ")), command.is_output_read))
    return []


def _overrides_of(run: ScriptRun, path: Path) -> list[str]:
    launches = [words for words in map(_launch_words, run.commands) if words]
    if not launches:
        for command in run.commands:
            for module in filter(_OTHER_ENTRY_POINT.fullmatch, command.words):
                raise ValueError(f"{path} starts {module}; only the settings of verl.trainer.main_ppo convert")
        if run.failure:
            raise ValueError(f"{path} failed before it started verl: {run.failure}")
    if len(launches) != 1:
        raise ValueError(f"{path} must start verl.trainer.main_ppo once, but does so {len(launches)} times")
    [words] = launches

    other = re.search(r"--config-name[= ](?!ppo_(megatron_)?trainer|dapo_trainer)(\S+)", " ".join(words))
    if other:
        raise ValueError(f"{path} takes values from verl's config {other[2]}; write those as key=value overrides")
    for word in words:
        if word.startswith(UNKNOWN):
            raise ValueError(f"{path} takes arguments from the output of {word.removeprefix(UNKNOWN)}; write them out")
    return [word for word in words if "=" in word and not word.startswith("--")]


def _mark_changes(overrides: list[str], second_run: ScriptRun, programs: str) -> list[str]:
    """Marks as unknown each value that is another in the second run."""
    again = {word for command in second_run.commands for word in _launch_words(command)}
    marked = []
    for word in overrides:
        key = word.partition("=")[0]
        is_same = word in again or not again
        # A run's name often holds the time.
        keeps_value = is_same or UNKNOWN in word or key.lstrip("+") in verl_keys.NAMES
        marked.append(word if keeps_value else f"{key}={UNKNOWN}{programs}")
    return marked


def _with_hub_names(overrides: list[str], commands: Sequence[Command]) -> list[str]:
    """Where the script would have downloaded a model into a folder that is not there, the model's name is taken."""
    names = {}
    for command in commands:
        words = [part for word in command.words for part in word.split("=", 1)]
        is_download = words[0] in ("hf", "huggingface-cli") and words[1:2] == ["download"]
        # A name alone would not keep the revision.
        if is_download and "--local-dir" in words[:-1] and "--revision" not in words:
            folder = Path(words[words.index("--local-dir") + 1])
            if not words[2].startswith("-") and not folder.exists():
                names[folder] = words[2]
    changed = []
    for word in overrides:
        key, _, value = word.partition("=")
        name = names.get(Path(value)) if key.endswith("model.path") else None
        changed.append(f"{key}={name}" if name else word)
    return changed
