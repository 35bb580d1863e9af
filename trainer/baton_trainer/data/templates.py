"""Loads prompt and chat templates from settings that hold Jinja text or the name of a file."""

import math
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment

_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def template_text(setting: str | None) -> str | None:
    """Returns the template that `setting` holds or names. Raises if it names a missing template file."""
    if not setting or "{" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"template {setting}: not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        if setting.endswith(_SUFFIXES):
            raise ValueError(f"template {setting}: {error.strerror}") from None
        return setting


def prompt_template(setting: str | None) -> jinja2.Template | None:
    text = template_text(setting)
    try:
        environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_not_missing)
        return environment.from_string(text) if text else None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"data.prompt_template, line {error.lineno}: {error.message}") from None


def variables_of(setting: str | None) -> set[str]:
    return jinja2.meta.find_undeclared_variables(SandboxedEnvironment().parse(template_text(setting) or ""))


def is_missing(value: Any) -> bool:
    """Returns whether a dataset cell is empty: None, or the NaN that pandas writes for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _not_missing(value: Any) -> Any:
    """Rejects an empty cell, which would be rendered as the word None or nan."""
    if is_missing(value):
        raise jinja2.TemplateError("it shows a cell that is empty; write {{ name or '' }} if that is meant")
    return value


def keep_chat_template(folder: Path, setting: str | None) -> None:
    """Writes the run's template beside a trained model, so that prompts to it look as they did in training."""
    template = template_text(setting)
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        (folder / "chat_template.json").unlink(missing_ok=True)  # This is the base model's, in an older format.
