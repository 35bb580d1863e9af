"""One FSDP rank of one model. All of the model's ranks call each method together, unless it says otherwise."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from baton.errors import BatonError
from baton.model import pretrained
from baton.model.mixtures import experts_of
from baton.model.prompts import PromptEncoder
from baton.runtime.access import Keys
from baton.runtime.device import own_device
from baton.types import UpdateReport
from baton.weights.capturing.sources import TensorReader
from baton.weights.sending.contents import SnapshotContents
from baton.weights.sending.pipeline import UpdatePipeline
from baton_trainer.algorithms import gaps, objectives
from baton_trainer.backend import flash, lora, saving
from baton_trainer.backend.checkpoint import Files
from baton_trainer.backend.delta_rule import has_fused_kernel
from baton_trainer.backend.device import Offload, side_group, sum_of_squares
from baton_trainer.backend.flops import model_flops, peak_flops
from baton_trainer.backend.headroom import Headroom
from baton_trainer.backend.loading import load_sharded
from baton_trainer.backend.micro_batch import LayoutBuilder, MicroBatch
from baton_trainer.backend.model_writer import ModelWriter
from baton_trainer.backend.probe import Probe, cannot_split_context
from baton_trainer.backend.routes import RouteShape
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.types import Array, Loss, Metrics, TokenBatch

T = TypeVar("T")
Share = Sequence[TokenBatch]  # A rank's micro-batches.


@dataclass(frozen=True)
class Capabilities:
    """What the start-up checks found that a model can do, which decides how batches are split."""

    context_ranks: int
    hidden_size: int
    keys_per_token: int
    packs: bool
    # Why the model failed the start-up check for sequence packing, if it did.
    why_not_packed: str | None = None
    # What else makes the model slower than it could be. The caller logs it, because users do not see a rank's log.
    remarks: tuple[str, ...] = ()


class RankWorker:
    """Holds one rank's shards of a model, with their gradient and optimizer state."""

    def __init__(self, role: str, spec: BackendSpec, coordinator: str, load: Callable[..., Any] = load_sharded) -> None:
        self._role = role
        self._spec = spec
        self._device = own_device()
        prompts = PromptEncoder(spec.source_of(role), spec.image_options)
        self._dtype = pretrained.compute_dtype(spec.trainer.dtype, prompts.config)
        if role == "policy":
            spec.loss.build()
        if self._dtype == torch.float32:
            pretrained.hide_linear_attention_kernels()
        self.model: Any
        self.model, self._mesh = load(role, spec, prompts, self._dtype, self._device)
        self._writer = ModelWriter(prompts.source, download=False) if role == "policy" else None
        self._builder = LayoutBuilder(self.model, prompts, self._device, self._mesh.context_group)
        self._size = ModelSize.of(prompts.config)
        self._peak_flops = peak_flops(self._device, self._dtype)
        self._headroom = Headroom(self.model, self._size, role, spec, self._dtype, self._device)
        recomputes = spec.trainer.gradient_checkpointing
        self.model.blocks.recomputes_tower = self._device.type == "cuda" if recomputes == "auto" else recomputes
        if self._device.type == "cuda":
            flash.activate_fastest(self._device, self._size.head_size)
        self._probe = Probe(self._builder, self._dtype, spec.trainer.micro_batch_tokens)
        self.model.uses_own_logits = role != "critic" and self._probe.check_head() is not None
        self._trained: dict[str, Any] = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }
        if self._trained:
            settings = spec.optimizer_of(role)
            by_mesh = dict[Any, list[Any]]()
            # Parameters are grouped by device mesh, since one fused AdamW call cannot mix meshes.
            for parameter in self._trained.values():
                by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
            groups = [{"params": parameters} for parameters in by_mesh.values()]
            self._optimizer = torch.optim.AdamW(
                groups, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
            )
        update = spec.update
        self._warnings: list[str] = []
        self._pipeline = UpdatePipeline(
            *(coordinator, update.transport, update.bucket_megabytes, update.delta, Keys.of_caller(None)),
            SnapshotContents(base_is_frozen=True, warn=self._warnings.append, lossy_merge=update.lossy_merge),
        )
        self._offload = Offload(self._device)
        self._saving: Future[Files | OSError] | None = None

    def capabilities(self, images: bool) -> Capabilities:
        """Reports whether sequence packing works for this model. `images` says if batches hold images."""
        sizes = (self._mesh.context, self._size.hidden, self._size.keys_per_token)
        if self._spec.trainer.packing is False:
            return Capabilities(*sizes, packs=False)
        remarks: list[str] = []
        reason = self._probe.check_packing(images)
        if reason is None and not images:
            reason = self._prepare_packed_path(remarks)
        if reason and self._mesh.context > 1:
            raise ValueError(cannot_split_context(reason))
        return Capabilities(*sizes, reason is None, reason, tuple(remarks))

    def route_shape(self) -> RouteShape | str | None:
        """Returns the shape of the routes that the model replays, or why it cannot. None if it is not meant to."""
        if self._role != "policy" or self._spec.trainer.routing_replay is False or not experts_of(self.model):
            return None
        cause = self._probe.check_replay()
        if cause and self._spec.trainer.routing_replay is True:
            raise ValueError(f"trainer.routing_replay: the policy cannot replay routes, because {cause}")
        return cause or self._probe.route_shape

    def _prepare_packed_path(self, remarks: list[str]) -> str | None:
        """Compiles and checks the pass that training will run. Returns why it fails even uncompiled, if it does."""
        config = self._spec.trainer
        is_gpu = self._device.type == "cuda"
        wants_kernel = is_gpu and self._size.is_hybrid and self._dtype == torch.bfloat16
        if wants_kernel and not has_fused_kernel(self._device, self._dtype):
            remarks.append(
                "has linear attention, which is far faster and smaller with flash-linear-attention installed"
            )
        blocks = self.model.blocks
        blocks.compiles = config.compiles(is_gpu)
        failure = self._headroom.calibrate(self._probe.check_training)
        if failure is None or not blocks.compiles:
            return failure
        if config.compile is True:
            raise ValueError(f"when the {self._role} is compiled, {failure}; set trainer.compile to false")
        remarks.append(f"is not compiled, because then {failure}")
        blocks.compiles = False
        return self._headroom.calibrate(self._probe.check_training)

    @torch.no_grad()
    def forward(self, share: Share, packed: bool, temperature: float, adapter_off: bool) -> Array:
        """Returns the response tokens' log-probs, or a critic's values, concatenated over micro-batches."""
        self.model.use_packed_attention(packed)
        columns = []
        with lora.switched_off(self.model) if adapter_off else contextlib.nullcontext():
            for part in share:
                batch = MicroBatch(part, self._builder, packed)
                outputs, _ = self.model(batch.layout.inputs, batch.targets, temperature)
                columns.append(batch.column(outputs)[: batch.size])
        self.model.reshard()
        return np.asarray(torch.cat(columns).cpu())

    def forward_backward(self, share: Share, packed: bool, loss: Loss) -> Metrics:
        """Adds to the gradient. Returns this rank's part of the loss, and each other metric summed over its tokens."""
        self.model.use_packed_attention(packed)
        sums: list[torch.Tensor] = []
        counts: Metrics = {"tokens/total": 0, "tokens/computed": 0}
        flops = 0.0
        room = self._headroom.measure()
        origins = gaps.origins_in(share)
        for number, part in enumerate(share, 1):
            # HSDP all-reduces only after the last micro-batch.
            self.model.set_requires_all_reduce(number == len(share))
            batch = MicroBatch(part, self._builder, packed)
            self.model.blocks.recomputation = self._headroom.plan(batch.layout, room)
            columns = batch.padded_columns()
            outputs = self.model(batch.layout.inputs, batch.targets, loss.temperature)
            terms = dict(objectives.per_token(loss, batch.padded(outputs[0]), batch.padded(outputs[1]), columns))
            terms["loss"] = terms["loss"] * columns["loss_weights"]
            totals = {name: term.where(columns["loss_mask"], 0).sum() for name, term in terms.items()}
            totals["loss"].backward()
            totals |= gaps.sums_by_origin(terms, columns, origins)
            sums.append(torch.stack(list(totals.values())).detach())
            if len(part):
                counts["tokens/total"] += sum(len(path) + 1 for path in batch.layout.paths)
                counts["tokens/computed"] += len(batch.layout.positions) * self._mesh.context
                flops += model_flops(self._size, batch, self._role, self._spec.trainer.lora.rank > 0)
        if self._peak_flops:
            counts["seconds_at_peak"] = flops / self._peak_flops
        return dict(zip(totals, torch.stack(sums).double().sum(0).tolist(), strict=True)) | counts

    def optim_step(self, learning_rate: float, apply: bool) -> float:
        """Returns the gradient's norm. It is the same on all ranks, so all step or all skip."""
        gradients = [weight.grad.to_local() for weight in self._trained.values() if weight.grad is not None]
        squares = sum_of_squares(gradients).to(self._device)
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item() / self._mesh.replicate)
        if math.isfinite(norm) and apply:
            limit = self._spec.optimizer_of(self._role).max_grad_norm
            if norm > limit:
                for gradient in gradients:
                    gradient.mul_(limit / norm)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def capture(self, begin_first: bool) -> BatonError | None:
        """Copies the weights to host memory for `send`.

        Both return a failure and do not raise it, because the ranks are still in sync and need no restart.
        """
        self._sending_group = side_group("sending")
        outcome = _or_error(lambda: self._pipeline.capture(self.model.model, begin_first))
        return outcome if isinstance(outcome, BatonError) else None

    def has_capture(self) -> bool:
        return self._pipeline.latest is not None

    def send(self, global_steps: int | None, interrupt: str) -> UpdateReport | BatonError:
        """Sends the latest capture to the replicas. It may overlap any call except `capture`."""
        capture = self._pipeline.latest
        assert capture is not None
        return _or_error(lambda: self._pipeline.send(capture, global_steps, interrupt, self._sending_group))

    def save_model(self, folder: Path) -> OSError | None:
        """Saves in the compute dtype, or in float32 if the replicas serve that, so that no precision is lost.

        The weights that an adapter is merged into are always saved in float32.
        """
        assert self._writer is not None
        dtype = torch.float32 if self.served_dtype() == "float32" else self._dtype
        reader = TensorReader(names=self._writer.names)
        tensors = reader.read(self.model.model)
        try:
            if dist.get_rank() == 0:
                self._writer.write(tensors, folder, dtype, reader.adapted_names(self.model.model))
        except OSError as error:
            return error
        finally:
            deque(tensors, maxlen=0)
        return None

    def served_dtype(self) -> str:
        return str(self._pipeline.served_dtype or self._dtype).removeprefix("torch.")

    def take_warnings(self) -> list[str]:
        """Returns and clears the warnings. The caller logs them, because users do not see a rank's log."""
        taken = list(self._warnings)
        self._warnings[:] = []
        return taken

    def start_saving(self, folder: Path) -> None:
        self._saving = saving.start_saving_state(self._trained, self._optimizer, folder)

    def saving_outcome(self) -> Files | OSError | None:
        """Returns this rank's saved files or write error, or None while it writes. It waits for no other rank."""
        assert self._saving is not None
        return self._saving.result() if self._saving.done() else None

    def load_state(self, folder: Path) -> int:
        self._optimizer.zero_grad()
        return saving.load_state(self._trained, self._optimizer, folder)

    def offload(self) -> None:
        """Moves weights and optimizer state to host memory. Until `onload`, no call may touch the model."""
        gradients = [weight.grad for weight in self._trained.values() if weight.grad is not None]
        moments = (
            [moment for state in self._optimizer.state.values() for moment in state.values()] if self._trained else []
        )
        self._offload.move_out([*self.model.parameters(), *gradients, *moments])

    def onload(self) -> None:
        self._offload.onload()

    def close(self) -> None:
        self._pipeline.close()


def _or_error(work: Callable[[], T]) -> T | BatonError:
    try:
        return work()
    except BatonError as error:
        return error
