"""Reads a Dockerfile, and carries out its steps in a `Root`. It refuses whatever it would have to guess at."""

import fnmatch
import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tests.image.root import Root

_FLAGS = {
    "FROM": set(),
    "ARG": set(),
    "ENV": set(),
    "RUN": {"mount"},
    "COPY": {"chmod"},
    "USER": set(),
    "WORKDIR": set(),
    "ENTRYPOINT": set(),
}


@dataclass(frozen=True)
class Step:
    """One instruction, such as `COPY --chmod=755 a b`."""

    instruction: str
    flags: dict[str, str]
    text: str


def read_steps(dockerfile: str) -> list[Step]:
    lines = [line for line in dockerfile.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    steps = []
    for line in "\n".join(lines).replace("\\\n", "").splitlines():
        instruction, _, text = line.partition(" ")
        flags = {}
        while text.lstrip().startswith("--"):
            flag, _, text = text.lstrip().partition(" ")
            name, _, value = flag.removeprefix("--").partition("=")
            flags[name] = value
        if instruction not in _FLAGS or flags.keys() - _FLAGS[instruction]:
            raise ValueError(f"`make test-image` cannot carry out this step: {line}")
        steps.append(Step(instruction, flags, text.strip()))
    return steps


def base_of(steps: list[Step]) -> tuple[str, str]:
    """Returns the version of Python and Debian's release."""
    bases = [step.text for step in steps if step.instruction == "FROM"]
    match = re.fullmatch(r"python:(\d+\.\d+)-slim-(\w+)", " ".join(bases))
    if not match:
        raise ValueError(f"`make test-image` can only stand in for one python:VERSION-slim-RELEASE, not for {bases}")
    return match[1], match[2]


def copy_context(checkout: Path, context: Path) -> None:
    """Copies what Docker would be sent."""
    patterns = (checkout / ".dockerignore").read_text().split()

    def is_ignored(path: Path) -> bool:
        for pattern in patterns:
            may_match = pattern.startswith("**/") or path.parent == checkout
            if may_match and fnmatch.fnmatch(path.name, pattern.removeprefix("**/")):
                return True
        return False

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_ignored(Path(folder, name))]

    shutil.copytree(checkout, context, symlinks=True, ignore=ignored)


class Build:
    """Carries out steps in order. As in Docker, an `ARG` reaches later steps, and only an `ENV` stays in the image."""

    def __init__(self, root: Root, context: Path) -> None:
        self.entrypoint: list[str] = []
        self._root = root
        self._context = context
        self._arguments: dict[str, str] = {}

    def carry_out(self, step: Step) -> None:
        match step.instruction:
            case "ARG":
                self._arguments.update(self._assignments(step))
            case "ENV":
                self._root.environment.update(self._assignments(step))
            case "RUN":
                self._run(step)
            case "COPY":
                self._copy(step)
            case "USER":
                self._root.user = self._expand(step.text)
            case "WORKDIR":
                self._root.workdir = self._expand(step.text)
                self._root.file(self._root.workdir).mkdir(parents=True, exist_ok=True)
            case "ENTRYPOINT":
                self.entrypoint = json.loads(step.text)

    def _run(self, step: Step) -> None:
        mounts = {}
        if "mount" in step.flags:
            kind, _, target = step.flags["mount"].partition(",target=")
            if kind != "type=bind" or "," in target:
                raise ValueError(f"`make test-image` cannot mount {step.flags['mount']}")
            mounts[target] = self._context
        self._root.run(["/bin/sh", "-c", step.text], self._arguments, mounts, online=True)

    def _copy(self, step: Step) -> None:
        source, target = shlex.split(self._expand(step.text))
        copy = shutil.copy(self._context / source, self._root.file(target))
        if "chmod" in step.flags:
            Path(copy).chmod(int(step.flags["chmod"], 8))

    def _assignments(self, step: Step) -> dict[str, str]:
        assignments = {}
        for word in shlex.split(step.text):
            name, value = word.split("=", 1)
            assignments[name] = self._expand(value)
        return assignments

    def _expand(self, text: str) -> str:
        return Template(text).substitute(self._arguments | self._root.environment)
