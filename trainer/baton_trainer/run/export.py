"""Exports a checkpoint as a model that transformers and vLLM can load, using one CPU process."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch

from baton.errors import writing
from baton.model import pretrained
from baton.weights.capturing.lora import MergeLoss
from baton.weights.capturing.sources import TensorReader
from baton_trainer.backend import saving
from baton_trainer.backend.checkpoint import PARTIAL_SUFFIX, Checkpoint, replacing
from baton_trainer.backend.model import TrainedModel, add_lora
from baton_trainer.data.templates import keep_chat_template
from baton_trainer.run.checkpoints import RunCheckpoints


def find_checkpoint(run_dir: Path, step: str) -> Checkpoint:
    """Raises if the chosen checkpoint is damaged, rather than falling back on another."""
    checkpoints = RunCheckpoints(run_dir)
    if not (folders := {str(number): folder for number, folder in checkpoints.folders().items()}):
        raise ValueError(f"{run_dir} has no checkpoints")
    if step == "best":
        if (found := checkpoints.best()) is None:
            raise ValueError(f"no checkpoint of {run_dir} was validated, so none is best; use --step last")
    elif step == "last" or step in folders:
        found = Checkpoint.read(folders.get(step) or [*folders.values()][-1])
    else:
        raise ValueError(f"--step must be best, last or one of {', '.join(folders)}, not {step!r}")
    found.verify()
    return found


def better_steps(run_dir: Path, checkpoint: Checkpoint) -> Iterator[str]:
    """Yields a remark if the best validation is not that of `checkpoint`, the best one that was saved."""
    scores = RunCheckpoints(run_dir).scores()
    saved = checkpoint.notes["step"]
    best = max(scores, key=scores.__getitem__)
    if scores[best] > scores[saved]:
        which = f"step {best}, which has no checkpoint," if best else "the model before training"
        yield f"{which} did better in validation than step {saved}, the best that was saved"


def export(checkpoint: Checkpoint, output: Path, dtype_name: str, adapter: bool, base: str | None = None) -> str | None:
    """If a LoRA adapter was merged, returns a message on how much of its weight change was lost to rounding."""
    # A new file system's lost+found and a killed export's temporary folder do not count as content.
    if output.exists() and {each.name for each in output.iterdir()} - {"lost+found", PARTIAL_SUFFIX}:
        raise ValueError(f"{output} is not empty")
    if adapter and not checkpoint.lora.rank:
        raise ValueError("--adapter: the run did not use LoRA")
    if dtype_name != "auto" and dtype_name not in pretrained.DTYPES:
        raise ValueError(f"--dtype must be auto, {', '.join(pretrained.DTYPES)}, not {dtype_name!r}")
    config = checkpoint.run_config
    base_model = checkpoint.policy_source(moved_to=base)
    dtype = (
        pretrained.DTYPES.get(dtype_name)
        or _served_dtype(checkpoint)
        or pretrained.load_config(base_model).dtype
        or torch.float32
    )
    model = pretrained.load_model(base_model, torch.float32)
    settings = add_lora(model, checkpoint.lora) if checkpoint.lora.rank else None
    saving.load_weights(
        dict(TrainedModel(model, frozenset(), critic=False).named_parameters()), checkpoint.folder / "policy"
    )
    loss = MergeLoss(dtype)
    with replacing(output) as folder, writing(output):
        if settings is not None and adapter:
            tensors = {
                f"base_model.model.{name.replace('.default.', '.')}": each.detach().contiguous()
                for name, each in model.named_parameters()
                if ".lora_" in name
            }
            saving.save_tensors(tensors, folder / "adapter_model.safetensors")
            origin = {"base_model_name_or_path": base_model.name, "revision": base_model.revision}
            dataclasses.replace(settings, **origin).save_pretrained(str(folder))
        else:
            saving.save_model(TensorReader().read(model, loss=loss), folder, base_model, dtype)
        keep_chat_template(folder, config.get("data", {}).get("chat_template"))
    if loss.share is None:
        return None
    return f"the adapter is merged, and {loss}" + (f"; {saving.HOW_TO_KEEP_AN_ADAPTER}" if loss.matters else "")


def _served_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Returns the dtype that the replicas served, since a coarser one could round away what was learned."""
    named = (checkpoint.run_config.get(section, {}).get("dtype") for section in ("rollout", "trainer"))
    return next((pretrained.DTYPES[name] for name in (checkpoint.dtype, *named) if name in pretrained.DTYPES), None)
