"""Exports a checkpoint as a model that transformers and vLLM can load, using one CPU process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from baton.errors import writing
from baton.model import pretrained
from baton.model.adapter import base_of
from baton.types import ModelSource
from baton.weights.capturing.base_check import require_same_as_stored
from baton.weights.capturing.lora import MergeLoss
from baton.weights.capturing.sources import TensorReader
from baton_trainer.backend import lora, saving, starting_adapter
from baton_trainer.backend.checkpoint import PARTIAL_SUFFIX, Checkpoint, replacing
from baton_trainer.backend.model import TrainedModel
from baton_trainer.backend.model_writer import ModelWriter, save_tensors
from baton_trainer.data.templates import keep_chat_template
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.model_card import write_model_card


def find_checkpoint(run_dir: Path, step: str) -> Checkpoint:
    """Raises if the chosen checkpoint is damaged, rather than falling back on another."""
    checkpoints = RunCheckpoints(run_dir)
    folders = {str(number): folder for number, folder in checkpoints.folders().items()}
    if not folders:
        raise ValueError(f"{run_dir} has no checkpoints")
    if step == "best":
        found = checkpoints.best()
        if found is None:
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
    """If a LoRA adapter was merged in a dtype that was asked for, returns a message on how much of it was lost."""
    # A new file system's lost+found and a killed export's temporary folder do not count as content.
    if output.exists() and {entry.name for entry in output.iterdir()} - {"lost+found", PARTIAL_SUFFIX}:
        raise ValueError(f"{output} is not empty")
    if adapter and not checkpoint.lora.rank:
        raise ValueError("--adapter: the run did not use LoRA")
    if dtype_name != "auto" and dtype_name not in pretrained.DTYPES:
        raise ValueError(f"--dtype must be auto, {', '.join(pretrained.DTYPES)}, not {dtype_name!r}")
    config = checkpoint.run_config
    source = checkpoint.policy_source(moved_to=base)
    base_model = base_of(source)
    dtype = (
        pretrained.DTYPES.get(dtype_name)
        or _served_dtype(checkpoint)
        or pretrained.load_config(base_model).dtype
        or torch.float32
    )
    writer = ModelWriter(source)
    model = pretrained.load_model(base_model, torch.float32, dequantize=True)
    if writer.is_comparable:
        require_same_as_stored(model, writer.names, writer.stored, dtype)
    shape = _as_at_the_start(model, source, writer, checkpoint)
    saving.load_weights(
        dict(TrainedModel(model, frozenset(), critic=False).named_parameters()), checkpoint.folder / "policy"
    )
    loss = MergeLoss(dtype)
    with replacing(output) as folder, writing(output):
        if shape is not None and adapter:
            settings, tensors = lora.for_peft(model, shape)
            save_tensors(tensors, folder / "adapter_model.safetensors")
            settings.base_model_name_or_path = base_model.name
            settings.revision = base_model.revision
            settings.save_pretrained(str(folder))
        else:
            reader = TensorReader(names=writer.names)
            if dtype_name == "auto":
                writer.write(reader.read(model), folder, dtype, in_float32=reader.adapted_names(model))
            else:
                writer.write(reader.read(model, loss=loss), folder, dtype)
        keep_chat_template(folder, config.get("data", {}).get("chat_template"))
        write_model_card(folder, checkpoint, checkpoint.folder.parents[1], base_model.name, adapter)
    if loss.share is None:
        return None
    advice = "; without --dtype, or with --adapter, all of it is kept" if loss.matters else ""
    return f"the adapter is merged, and {loss}{advice}"


def _as_at_the_start(
    model: Any, source: ModelSource, writer: ModelWriter, checkpoint: Checkpoint
) -> lora.AdapterShape | None:
    """Gives the base model the adapter that the run began with. Returns its shape if the run trained one."""
    layers = writer.names.read_adapter(source)
    if not checkpoint.lora.rank:
        starting_adapter.merge(model, layers)
        return None
    if layers:
        shape = starting_adapter.add_beside(model, source, layers)
        starting_adapter.fill(model, layers)
        return shape
    shape = lora.AdapterShape.new(model, checkpoint.lora.model_copy(update={"targets": checkpoint.lora_targets()}))
    lora.add_adapter(model, shape)
    return shape


def _served_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Returns the dtype that the replicas served, since a coarser one could round away what was learned."""
    named = (checkpoint.run_config.get(section, {}).get("dtype") for section in ("rollout", "trainer"))
    return next((pretrained.DTYPES[name] for name in (checkpoint.dtype, *named) if name in pretrained.DTYPES), None)
