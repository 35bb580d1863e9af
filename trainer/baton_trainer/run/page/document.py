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

_SCRIPTS = ("text.js", "sources.js", "charts.js", "summary.js", "step.js", "search.js", "timeline.js", "main.js")


def document(runs: Sequence[ShownRun], content: dict[str, Any] | None = None) -> bytes:
    """Without `content`, the page asks its server."""
    folder = resources.files(__package__) / "static"
    scripts = [get_plotlyjs(), "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    rules = [
        "default-src 'none'",
        "script-src " + " ".join(f"'sha256-{digest}'" for digest in digests),
        "style-src 'unsafe-inline'",  # The charts set styles.
        "img-src data: blob:",
        "form-action 'none'",
        "connect-src 'self'" if content is None else "connect-src 'none'",
    ]
    template = jinja2.Template((folder / "page.html").read_text("utf-8"), autoescape=True)
    page: str = template.render(
        name=" and ".join(run.name for run in runs),
        policy="; ".join(rules),
        style=(folder / "page.css").read_text("utf-8"),
        content=as_json(content).decode(),
        scripts=scripts,
    )
    return page.encode(errors="replace")


def as_json(content: Any) -> bytes:
    """The result has no `<`, so it cannot end the element that holds it."""
    text = json.dumps(finite(content), ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="replace")
