"""The worker groups of a trainer, and what is done with a batch on them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton import tasks
from baton.cluster.group import WorkerGroup
from baton.cluster.pool import ResourcePool
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.types import Sample, UpdateReport
from baton_trainer.service import monitoring
from baton_trainer.service.batching import plan_micro_batches
from baton_trainer.service.config import ServiceSpec
from baton_trainer.service.objectives import Objective


class Roles:
    def __init__(
        self, spec: ServiceSpec, pools: Mapping[str, ResourcePool], coordinator: str, env: Mapping[str, str]
    ) -> None:
        self.spec = spec
        self.optimizer_steps = 0
        self._pools = pools
        self._coordinator = coordinator
        self._env = env
        self._groups: dict[str, WorkerGroup] = {}
        self._packed = False

    async def start(self) -> None:
        """From the model's own weights. Ends any earlier workers first."""
        self.kill()
        worker = "baton_trainer.service.worker:RoleWorker"
        for role in self.spec.roles:
            pool = self._pools.get(role, self._pools["policy"])  # A run that claims the trainer may bring new roles.
            self._groups[role] = WorkerGroup(pool, worker, role, self.spec, self._coordinator, name=role, env=self._env)
        await tasks.all_of(group.ready for group in self._groups.values())
        self._packed = (await self._on_all("policy", "is_packed"))[0]
        self.optimizer_steps = 0

    def kill(self) -> None:
        while self._groups:
            self._groups.popitem()[1].kill()

    async def score(self, role: str, samples: Sequence[Sample], temperature: float) -> list[list[float]]:
        adapter_off = role == "reference" and bool(self.spec.trainer.lora.rank)
        plan, results = await self._on_shares(
            "policy" if adapter_off else role, "score", samples, temperature, adapter_off
        )
        indices = [index for share in plan for batch in share for index in batch]
        rows = dict(zip(indices, (row for share in results for batch in share for row in batch), strict=True))
        return [rows[index] for index in range(len(samples))]

    async def train(self, role: str, samples: Sequence[Sample], objective: Objective) -> dict[str, float]:
        _, results = await self._on_shares(role, "train", samples, objective)
        metrics: Counter[str] = Counter()
        for part, _ in results:
            metrics.update(part)
        norm = results[0][1]
        skipped = not (math.isfinite(norm) and objective.totals.tokens)
        self.optimizer_steps += role == "policy" and not skipped
        result = {**metrics, "grad_norm": norm, "skipped": float(skipped), "tokens": objective.totals.tokens}
        monitoring.note_step(role, result)
        return result

    async def publish(self, global_steps: int | None, interrupt: str) -> UpdateReport:
        outcome: UpdateReport | BatonError = (await self._on_all("policy", "publish", global_steps, interrupt))[0]
        if isinstance(outcome, BatonError):
            raise outcome
        return outcome

    async def save_model(self, folder: Path) -> None:
        _check_written(folder, await self._on_all("policy", "save_model", folder))

    async def save_checkpoint(self, folder: Path) -> None:
        for role in self.spec.trained_roles:
            _check_written(folder, await self._on_all(role, "save_state", folder / role))

    async def load_checkpoint(self, folder: Path) -> None:
        steps = {role: (await self._on_all(role, "load_state", folder / role))[0] for role in self.spec.trained_roles}
        self.optimizer_steps = steps["policy"]

    async def _on_all(self, role: str, method: str, *args: Any) -> list[Any]:
        with monitoring.CALLS.labels(method).time():
            return await self._groups[role].on_all(method, *args, seconds=timeouts().trainer)

    async def _on_shares(
        self, role: str, method: str, samples: Sequence[Sample], *args: Any
    ) -> tuple[list[list[list[int]]], list[Any]]:
        group, budget = self._groups[role], self.spec.trainer.micro_batch_tokens
        # An image's true length is known only on the rank, so it is given a fair part of the budget.
        lengths = [len(s.prompt_ids) + len(s.response_ids) + len(s.images) * budget // 4 for s in samples]
        plan = plan_micro_batches(lengths, len(group), budget, self._packed)
        shares = [[[samples[index] for index in batch] for batch in share] for share in plan]
        with monitoring.CALLS.labels(method).time():
            return plan, await group.on_each(method, shares, *args, seconds=timeouts().trainer)


def _check_written(folder: Path, failures: Sequence[OSError | None]) -> None:
    if failure := next(filter(None, failures), None):
        raise BatonError(f"cannot write {folder}: {failure}", Code.REFUSED)
