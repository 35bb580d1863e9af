"""`baton_run.json`: which run a folder holds, and the config and placement that it was last started with."""

import json
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from baton.errors import one_line, write_atomically

FILE_NAME = "baton_run.json"


def as_given(config: BaseModel) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else to_jsonable_python(value)

    return yaml.safe_dump(plain(config.model_dump(exclude_unset=True)), sort_keys=False)


@dataclass(frozen=True)
class RunIdentity:
    """A resumed run keeps its `id`, and a branch gets a new one."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    config: dict[str, Any] = field(default_factory=dict)
    given: str = "{}"  # Only the keys that the user set. It is YAML, since JSON would turn keys such as 1 into text.
    places: dict[str, str] = field(default_factory=dict)  # The GPUs of the trainer and of each replica.
    branched_from: str | None = None

    @classmethod
    def read(cls, run_dir: Path) -> Self | None:
        """Returns None for a new folder, and for one of formats 1 and 2."""
        path = run_dir / FILE_NAME
        return cls.parse(path.read_bytes(), str(path)) if path.exists() else None

    @classmethod
    def parse(cls, text: bytes, name: str) -> Self:
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is damaged, or is not a run's ({one_line(error)}); remove it") from None

    def write(self, run_dir: Path) -> None:
        write_atomically(run_dir / FILE_NAME, json.dumps(asdict(self), indent=2).encode() + b"\n")
