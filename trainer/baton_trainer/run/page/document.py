"""The page's HTML. It holds its style and its scripts, and its policy lets it load and run nothing else."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from baton_trainer.run.page.overview import ShownRun
from baton_trainer.run.records import finite

# These ask for the metrics, which the server then reads while the browser loads the charts' library.
_EARLY_SCRIPTS = ("text.js", "sources.js")
_LATE_SCRIPTS = ("charts.js", "summary.js", "step.js", "search.js", "timeline.js", "main.js")


def document(runs: Sequence[ShownRun], content: dict[str, Any] | None = None) -> bytes:
    """Without `content`, the page asks its server."""
    scripts = [_script(_EARLY_SCRIPTS), get_plotlyjs(), _script(_LATE_SCRIPTS)]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    rules = [
        "default-src 'none'",
        "script-src " + " ".join(f"'sha256-{digest}'" for digest in digests),
        "style-src 'unsafe-inline'",  # The charts set styles.
        "img-src data: blob:",
        "form-action 'none'",
        "connect-src 'self'" if content is None else "connect-src 'none'",
    ]
    template = jinja2.Template(_static("page.html"), autoescape=True)
    page: str = template.render(
        name=" and ".join(run.name for run in runs),
        policy="; ".join(rules),
        style=_static("page.css"),
        content=as_json(content).decode(),
        scripts=scripts,
    )
    return page.encode(errors="replace")


def as_json(content: Any) -> bytes:
    """The result has no `<`, so it cannot end the element that holds it."""
    text = json.dumps(finite(content), ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="replace")


def _script(names: Sequence[str]) -> str:
    return "\n".join(['"use strict";', *map(_static, names)])


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")
