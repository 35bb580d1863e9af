"""The model card of an export. It may be published, so it names no path of the machine."""

import os
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.run.records import Records

BASE_CARD = "README.base.md"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SETTINGS = ("method", "advantage.function", "loss.function", "optimizer.learning_rate", "trainer.lora.rank")


def write_model_card(folder: Path, checkpoint: Checkpoint, run_dir: Path, base: str, is_adapter: bool) -> None:
    """The base model's own card is kept beside it, and its licence carries over."""
    card = folder / "README.md"
    header: dict[str, Any] = {}
    if card.exists():
        header = _inherited(card)
        card.replace(folder / BASE_CARD)
    header |= {"library_name": "peft" if is_adapter else "transformers", "tags": ["baton"]}
    if not Path(base).is_absolute() and not Path(base).exists():
        header["base_model"] = base
    step = checkpoint.notes.get("step")
    lines = [f"# {_code(_short(base))}, trained with Baton", "", "| Training | |", "|---|---|"]
    lines += [f"| {name} | {_code(value)} |" for name, value in _facts(checkpoint).items()]
    validations = {row["step"]: row for row in Records(run_dir).rows("validation")}
    if step in validations:
        before = validations.get(0, {})
        lines += ["", f"| Held-out | Before training | At step {step} |", "|---|---|---|"]
        for name, value in validations[step].items():
            if name.endswith(("reward/mean", "accuracy/mean", "loss")) or name.startswith("pass@"):
                lines.append(f"| {_code(name)} | {_figure(before.get(name))} | {_figure(value)} |")
    loader = "peft import AutoPeftModelForCausalLM" if is_adapter else "transformers import pipeline"
    use = 'AutoPeftModelForCausalLM.from_pretrained(".")' if is_adapter else 'pipeline("text-generation", model=".")'
    lines += ["", "```python", f"from {loader}", "", f"model = {use}", "```"]
    card.write_text(f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n" + "\n".join(lines) + "\n")


def _inherited(card: Path) -> dict[str, Any]:
    try:
        metadata = metadata_load(card) or {}
    except (ValueError, yaml.YAMLError):
        return {}
    return {key: metadata[key] for key in _INHERITED if key in metadata}


def _facts(checkpoint: Checkpoint) -> dict[str, str]:
    config = checkpoint.run_config
    facts: dict[str, Any] = {"steps": checkpoint.notes.get("step")}
    for key in _SETTINGS:
        value: Any = config
        for part in key.split("."):
            value = value.get(part, {})
        facts[key] = value
    if config.get("method") == "sft":
        del facts["advantage.function"], facts["loss.function"]
    for name, dataset in {"": config, **config.get("datasets", {})}.items():
        sources = dataset.get("data", {}).get("train") or []
        facts[f"data {name}".strip()] = ", ".join(map(_short, [sources] if isinstance(sources, str) else sources))
    return {name: _short(str(value)) for name, value in facts.items() if value}


def _short(name: str) -> str:
    return os.path.basename(name.rstrip("/")) if name.startswith(("/", "~", ".")) else name  # noqa: PTH119


def _code(text: str) -> str:
    """Keeps a user's text from being read as Markdown."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
