"""The in-process ("embedded") engine: continuous batching over a transformers model.

One thread owns the model. It runs commands between steps, so a pause or a load never interrupts a step.
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import platform
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from baton.errors import BatonError, one_line
from baton.model import pretrained
from baton.model.adapter import base_of
from baton.model.mixtures import RouteRecorder
from baton.model.stored import StoredTensors
from baton.runtime import tasks
from baton.runtime.device import has_gpu, own_device
from baton.weights.snapshot.mappings import Mappings
from baton_rollout.engines import EngineListener, EngineRequest, Recorded, require_all_loaded, unrestored_parameters
from baton_rollout.engines.batch import KvBatch, speed_up_decoding
from baton_rollout.engines.embedded_adapter import EmbeddedAdapter
from baton_rollout.engines.logit_rules import RuleState
from baton_rollout.engines.sampling import Row, sample
from baton_rollout.served_model import ServedModel
from baton_rollout.snapshot import Snapshot
from baton_rollout.weight_files import WeightFiles

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_ROWS = 64
_PREFILL_TOKENS = 2048


class EmbeddedEngine:
    """An `Engine` that needs only transformers, for machines on which vLLM does not run."""

    batch_size = MAX_ROWS
    can_sleep = True
    can_force_tokens = True

    def __init__(self, served: ServedModel, listener: EngineListener) -> None:
        self.failure: str | None = None
        self._served = served
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="baton-engine", daemon=True)
        self._closed = False
        # Only the engine thread uses the fields below.
        self._model: Any = None
        self._batch: KvBatch | None = None
        self._slots = Mappings(lock_pages=False, read_only=True)
        self._has_base_weights = True
        self._shapes: list[torch.Size] = []
        self._adapter = EmbeddedAdapter(served.linear_layers)
        self._own_adapter: dict[str, torch.Tensor] = {}  # That of version 0, kept for a wake until an update comes.
        self._version = 0
        self._paused = False
        self._waiting: dict[int, Row] = {}
        self._rows: list[Row] = []
        self._live: set[int] = set()

    async def start(self) -> None:
        self._thread.start()
        await self._call(self._load_model)

    async def check_reload(self) -> list[str]:
        return await self._call(lambda: unrestored_parameters(self._model, self._load_base_weights))

    def why_adapter_is_refused(self, ranks: Mapping[str, int]) -> str | None:
        others = ranks.keys() - self._served.linear_layers.keys() - self._served.expert_matrices.keys()
        return f"its engine cannot adapt {min(others)}" if others else None

    def submit(self, request: EngineRequest) -> None:
        def enqueue() -> None:
            rules = RuleState(request.rules, request.token_ids, self._served.grammars) if request.rules else None
            self._waiting[request.id] = Row(request, rules)

        self._commands.put(enqueue)

    def cancel(self, request_id: int) -> None:
        def forget() -> None:
            self._waiting.pop(request_id, None)
            self._live.discard(request_id)

        self._commands.put(forget)

    async def has_mapped(self, snapshot: Snapshot) -> bool:
        return await self._call(lambda: self._slots.is_ready(os.dup(snapshot.slot.fd)))

    async def pause(self) -> None:
        await self._call(lambda: setattr(self, "_paused", True))

    async def load(self, snapshot: Snapshot) -> None:
        await self._call(lambda: self._load_snapshot(snapshot))

    async def resume(self) -> None:
        await self._call(lambda: setattr(self, "_paused", False))

    async def sleep(self) -> None:
        await self._call(self._free_memory)

    async def wake(self, snapshot: Snapshot | None) -> None:
        await self._call(lambda: self._wake(snapshot))

    async def close(self) -> None:
        self._closed = True
        self._commands.put(lambda: None)
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, 2)  # A stalled thread cannot be killed, so it is abandoned.

    async def _call(self, command: Callable[[], T]) -> T:
        return await tasks.submitted(command, self._commands.put)

    @torch.no_grad()
    def _run(self) -> None:
        while not self._closed:
            idle = self._paused or self.failure or not (self._rows or self._waiting)
            if idle or not self._commands.empty():
                self._commands.get()()
                continue
            try:
                self._step()
            except Exception as error:
                log.exception("the embedded engine failed")
                self.failure = one_line(error)
        self._model = self._batch = None

    def _step(self) -> None:
        assert self._batch is not None
        running = [index for index, row in enumerate(self._rows) if row.request.id in self._live]
        if len(running) < len(self._rows):
            self._batch.keep(running)
            self._rows = [self._rows[index] for index in running]
        if self._rows:
            self._emit(self._rows, self._batch.step([row.sampled[-1] for row in self._rows]))
        joining = self._take_waiting()
        if joining:
            self._rows += joining
            self._live.update(row.request.id for row in joining)
            for request in (row.request for row in joining):
                if request.prompt_logprobs is not None:
                    scores = self._batch.score(request.token_ids, request.prompt_logprobs)
                    self._loop.call_soon_threadsafe(self._listener.on_prompt_scored, request.id, scores)
            prompt = joining[0].request.with_images
            if prompt:
                self._emit(joining, self._batch.add_with_images(prompt, self._served.prompts))
            else:
                self._emit(joining, self._batch.add([row.request.token_ids for row in joining]))

    def _take_waiting(self) -> list[Row]:
        joining: list[Row] = []
        prompts: set[tuple[int, ...]] = set()
        for row in list(self._waiting.values())[: MAX_ROWS - len(self._rows)]:
            prompts.add(tuple(row.request.token_ids))
            alone = row.request.with_images or (joining and joining[0].request.with_images)
            if joining and (alone or len(prompts) * max(map(len, prompts)) > _PREFILL_TOKENS):
                break
            joining.append(self._waiting.pop(row.request.id))
        return joining

    def _emit(self, rows: list[Row], logits: torch.Tensor) -> None:
        log_probs = sample(logits, rows, self._served.eos_ids, self._served.prompts.placeholder_ids)
        self._live.difference_update(row.request.id for row in rows if row.finished)
        assert self._batch is not None
        wants_routes = any(row.request.routes_from is not None for row in rows)
        routes = self._batch.last_routes() if wants_routes else None
        outputs = []
        for index, row in enumerate(rows):
            recorded = Recorded(routes[index] if routes else None, row.kept_set)
            outputs.append((row.request.id, row.sampled[-1], log_probs[index], row.likeliest, recorded))
        version = self._version

        def deliver() -> None:
            for request_id, token, log_prob, likeliest, recorded in outputs:
                self._listener.on_tokens(request_id, [token], [log_prob], version, likeliest, recorded)

        with contextlib.suppress(RuntimeError):  # The event loop may have closed during this step.
            self._loop.call_soon_threadsafe(deliver)

    def _load_model(self) -> None:
        device = own_device()
        self._model = pretrained.load_model(base_of(self._served.source), self._served.dtype).to(device).eval()
        self.base_weights = self._served.open_base_weights()
        self.weight_files = WeightFiles.of(self._served.source)
        self._restore_float32_constants()
        speed_up_decoding(self._model)
        self._own_adapter = self._served.own_adapter()
        self._adapter.replace(self._model, self._own_adapter)
        self._recorder = RouteRecorder(self._model)
        self._batch = KvBatch(self._model, self._recorder)
        try:
            self._batch.add([[0, 0]])
            self._batch.step([0])
            self._batch.keep([])
        except Exception as error:
            message = f"engine transformers cannot run {self._served.source.name!r} ({one_line(error)}); use vllm"
            raise ValueError(message) from error

    def _restore_float32_constants(self) -> None:
        """transformers rounds such a tensor unless the model's class lists it. The trainer and vLLM do not."""
        if not self._served.float32_constants:
            return
        own = self._model.state_dict(keep_vars=True)
        stored = StoredTensors.of(self._served.source)
        for name, saved in self._served.float32_constants.items():
            own[name].data = stored.read(saved).to(own[name].device, copy=True)

    def _free_memory(self) -> None:
        self._batch = None
        self._rows = []
        self._has_base_weights = False
        self._shapes = [parameter.shape for parameter in self._model.parameters()]
        self._adapter.replace(self._model, {})
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        if has_gpu():
            torch.cuda.empty_cache()
        elif platform.libc_ver()[0] == "glibc":  # Without a trim, glibc does not return small freed blocks to the OS.
            ctypes.CDLL(None).malloc_trim(0)

    def _wake(self, snapshot: Snapshot | None) -> None:
        if snapshot is None and self.base_weights.why_unreadable:
            self._read_model_again()
            return
        for parameter, shape in zip(self._model.parameters(), self._shapes, strict=True):
            parameter.data = parameter.new_empty(shape)
        self._batch = KvBatch(self._model, self._recorder)
        if snapshot is None:
            self._restore_base_weights()
            self._adapter.replace(self._model, self._own_adapter)
        else:
            self._load_snapshot(snapshot)

    def _read_model_again(self) -> None:
        """Only transformers can read this model's files, and it opens them by name."""
        digest = self.weight_files.digest
        self._load_model()
        self._has_base_weights = True
        if self.weight_files.digest != digest:
            raise BatonError("the model's files have changed")

    def _restore_base_weights(self) -> None:
        if not self._has_base_weights:
            self.weight_files.require_unchanged()
            require_all_loaded(self._served, self._load_base_weights())
            self._has_base_weights = True

    def _load_snapshot(self, snapshot: Snapshot) -> None:
        tensors = dict(snapshot.layout.tensors(self._slots.of(os.dup(snapshot.slot.fd)), aliases=False))
        is_adapter = bool(snapshot.layout.base_checksum)
        if is_adapter:
            self._restore_base_weights()
        else:
            require_all_loaded(self._served, self._replace_weights(tensors))
        self._adapter.replace(self._model, tensors if is_adapter else {})
        self._own_adapter = {}
        self._version = snapshot.info.version
        self._has_base_weights = is_adapter

    def _load_base_weights(self) -> list[str]:
        return self._replace_weights(dict(self.base_weights.tensors(aliases=False)))

    def _replace_weights(self, tensors: dict[str, torch.Tensor]) -> list[str]:
        """Returns the names of the parameters that were not replaced."""
        own = self._model.state_dict(keep_vars=True)
        if not all(name in own and own[name].shape == tensor.shape for name, tensor in tensors.items()):
            # Checkpoint and in-memory tensor names can differ, as with fused experts, so transformers converts them.
            converted, report = type(self._model).from_pretrained(
                None, config=self._served.config, state_dict=tensors, dtype=self._served.dtype, output_loading_info=True
            )
            constants = self._served.float32_constants
            unrounded = {name: tensors[saved] for name, saved in constants.items() if saved in tensors}
            # Drop the tensors that were missing, which transformers has filled with random values.
            tensors = {
                name: tensor for name, tensor in converted.state_dict().items() if name not in report["missing_keys"]
            }
            tensors.update(unrounded)
        for name, tensor in tensors.items():
            own[name].copy_(tensor)
        replaced = {id(own[name]) for name in tensors}
        return [name for name, tensor in own.items() if id(tensor) not in replaced]
