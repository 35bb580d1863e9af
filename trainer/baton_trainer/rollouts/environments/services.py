"""The clients that an environment's samples use: for generation, rewards, and other models such as a judge."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from baton import Generation, RolloutClient
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.rollouts.environments.route_requests import RouteRequests
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.timeline import GENERATING, Timeline

_RETRIED_CODES = (Code.NO_REPLICA, Code.OVERLOADED)


@dataclass(frozen=True)
class RolloutServices:
    """What one dataset's samples share: the fleet, the rewards, the helper models and the formatter."""

    rollouts: RolloutClient
    rewards: RewardPool
    models: Mapping[str, ModelPool]
    formatter: PromptFormatter
    sandboxes: SandboxOpener = field(default_factory=SandboxOpener)
    routes: RouteRequests | None = None  # None unless the run replays routes.
    timeline: Timeline | None = None

    async def generate(self, **request: Any) -> Generation:
        """Retries for long enough to outlast a restart of the whole fleet, since the balancer gives up sooner."""
        attempt = functools.partial(self.rollouts.generate, **request)
        while True:
            began = time.time()
            reply = await tasks.retried(attempt, timeouts().startup, when=lambda error: error.code in _RETRIED_CODES)
            if self.timeline is not None:
                for replica in {span.replica for span in reply.spans}:
                    self.timeline.add(replica, GENERATING, began, time.time())
            if reply.stop_reason == "aborted":  # A reply that `/abort` cut off is generated again.
                continue
            if self.routes and "routes_from" in request:
                self.routes.check(reply)
            # The reply's own copy of a long prompt is large, and many may wait for their samples' threads at once.
            return replace(reply, prompt_ids=request["prompt_ids"])
