"""A row's task in a sandbox: how its folder is set up, and how the result is graded."""

import json
import secrets
from dataclasses import dataclass, fields
from typing import Any, Self

from pydantic import PositiveFloat

from baton_trainer.config import Arguments
from baton_trainer.data.tables import column, has_column
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.sandboxes.base import Sandbox

_ERROR_CHARACTERS = 4000


class WorkspaceSettings(Arguments):
    """The arguments of an environment that sets up and grades folders."""

    setup_timeout: PositiveFloat = 300
    grade_timeout: PositiveFloat = 300
    # For tasks such as "start a server". What still runs can then read the test files.
    keep_processes: bool = False


@dataclass(frozen=True)
class Workspace:
    """Each field is the row's column of that name. The test files reach the sandbox only once the policy is done."""

    files: dict[str, str]
    setup: str
    test_files: dict[str, str]
    grade: str
    sandbox_image: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        return cls(
            files=_files(row, "files"),
            setup=_text(row, "setup"),
            test_files=_files(row, "test_files"),
            grade=_text(row, "grade"),
            sandbox_image=_text(row, "sandbox_image"),
        )

    @property
    def sandbox_arguments(self) -> dict[str, str]:
        return {"image": self.sandbox_image} if self.sandbox_image else {}

    async def set_up(self, sandbox: Sandbox, settings: WorkspaceSettings) -> None:
        for path, content in self.files.items():
            await sandbox.write(path, content)
        if not self.setup:
            return
        done = await sandbox.run(["bash", "-e", "-c", self.setup], timeout=settings.setup_timeout)
        if done.status:
            ending = "passed environment.arguments.setup_timeout" if done.timed_out else f"exited with {done.status}"
            raise RuntimeError(f"the row's setup {ending}:\n{done.stderr[-_ERROR_CHARACTERS:]}".rstrip())

    async def graded(self, sandbox: Sandbox, settings: WorkspaceSettings) -> float:
        """Returns 1 if the row's command succeeds, and otherwise 0."""
        if not settings.keep_processes:
            await sandbox.end_processes()
        try:
            for path, content in self.test_files.items():
                await sandbox.write(path, content)
        except OSError:  # The policy may have blocked the way, which must not spare it the grade.
            return 0.0
        # Python would otherwise run code that the policy has left in its home, or as the tests' compiled files.
        variables = {"PYTHONNOUSERSITE": "1", "PYTHONPYCACHEPREFIX": f"/tmp/{secrets.token_hex(8)}"}
        command = ["bash", "-e", "-o", "pipefail", "-c", self.grade]
        done = await sandbox.run(command, env=variables, timeout=settings.grade_timeout)
        return float(done.status == 0)


COLUMNS = tuple(field.name for field in fields(Workspace))


def check_workspaces(rows: Tasks, are_graded: bool) -> None:
    for location, row in rows.table:
        try:
            workspace = Workspace.of(row)
            if are_graded and not workspace.grade:
                raise ValueError("it needs a column `grade`, with the command that succeeds if the task is solved")
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from None


def _text(row: dict[str, Any], name: str) -> str:
    value = column(row, name) if has_column(row, name) else None
    if not isinstance(value, str | None):
        raise ValueError(f"`{name}` must be text")
    return (value or "").replace("\r\n", "\n").strip()


def _files(row: dict[str, Any], name: str) -> dict[str, str]:
    """Takes an object from paths to texts, a list of objects with `path` and `content`, or either as JSON text."""
    value = (column(row, name) if has_column(row, name) else None) or {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
        pairs = value.items() if isinstance(value, dict) else [(file["path"], file["content"]) for file in value]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"`{name}` must map each path to its text") from None
    # Arrow gives each row the paths of all rows, with null for those of the others.
    files = {path: content for path, content in pairs if content is not None}
    if not all(isinstance(path, str) and isinstance(content, str) for path, content in files.items()):
        raise ValueError(f"`{name}` must map each path to its text")
    return files
