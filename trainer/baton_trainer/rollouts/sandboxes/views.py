"""Which of this machine's paths a sandbox shows, and which it covers below those."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class View:
    """A path inside the sandbox. It shows `source` read-only, or with `is_cover` something empty in its place."""

    path: Path
    source: Path
    is_cover: bool = False


def views(shown: Iterable[Path], hidden: Sequence[Path]) -> list[View]:
    """Returns the views in the order in which to mount them. A shown path below a hidden one is shown again."""
    sources = {path: path.resolve() for path in shown if path.exists()}
    secrets = [path.resolve() for path in hidden if path.exists()]
    by_path = {path: View(path, source) for path, source in sources.items()}
    for path, source in sources.items():
        for secret in secrets:
            if secret.is_relative_to(source):
                covered = path / secret.relative_to(source)
                by_path[covered] = View(covered, secret, is_cover=True)
    needed: list[View] = []
    for view in sorted(by_path.values(), key=lambda view: len(view.path.parts)):
        around = [outer for outer in needed if view.path.is_relative_to(outer.path)]
        is_in_sight = bool(around) and not around[-1].is_cover
        if is_in_sight == view.is_cover:
            needed.append(view)
    return needed
