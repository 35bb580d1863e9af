"""The live dashboard. Its HTML holds no data; it fetches `/live`, with an API key if one is needed."""

import asyncio
import base64
import contextlib
import hashlib
import re
import time
from collections import deque
from collections.abc import Iterable
from importlib import resources
from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from baton import wire
from baton.clients.coordinator import update_history
from baton.errors import BatonError
from baton.runtime.access import Scope
from baton.serving.http.app import router_for
from baton.serving.http.replies import json_response
from baton.types import ReplicaState
from baton.v1.common_pb2 import ReplicaStatus
from baton_balancer.balancer import Balancer

_SAMPLE_SECONDS = 1
_SAMPLES_KEPT = 300

_open = router_for(Scope.OPEN)
_watched = router_for(Scope.WATCH)
LIVE_ROUTERS = (_open, _watched)


@_open.get("/", summary="Show the live page", response_class=HTMLResponse)
async def live_page() -> Response:
    page = resources.files(__package__).joinpath("live.html").read_text("utf-8")
    return HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})


@_watched.get("/live", summary="Give what the live page shows")
async def live_data(request: Request) -> Response:
    response = json_response(await request.app.state.live.current())
    response.headers["Cache-Control"] = "no-store"
    return response


class LiveData:
    """What the live page shows: the fleet's state, its recent throughput and its weight updates."""

    def __init__(self, balancer: Balancer, coordinator: str) -> None:
        self._balancer = balancer
        self._coordinator = coordinator
        self._throughput: deque[tuple[float, float]] = deque(maxlen=_SAMPLES_KEPT)
        self._rates: dict[str, float] = {}
        self._history: dict[str, Any] = {"updates": [], "lost_replicas": []}

    async def sample_throughput(self) -> None:
        """Keeps measuring each replica's tokens per second, including those of other balancers' requests."""
        counts: dict[tuple[str, int], int] = {}
        while True:
            began = time.monotonic()
            await asyncio.sleep(_SAMPLE_SECONDS)
            replicas = self._balancer.fleet_status().replicas
            before = counts
            counts = {(replica.id, replica.incarnation): replica.tokens_generated for replica in replicas}
            seconds = time.monotonic() - began
            self._rates = {key[0]: (count - before.get(key, count)) / seconds for key, count in counts.items()}
            self._throughput.append((time.time(), sum(self._rates.values())))

    async def current(self) -> dict[str, Any]:
        has_coordinator = False
        with contextlib.suppress(BatonError):
            self._history = wire.to_dict(await update_history(self._coordinator, _SAMPLE_SECONDS))
            has_coordinator = True
        siblings = self._balancer.siblings
        queued = await siblings.queued(_SAMPLE_SECONDS) if siblings else self._balancer.dispatcher.queued
        status = self._balancer.fleet_status()
        replicas = _with_the_lost(status.replicas, self._history["lost_replicas"])
        fleet = wire.to_dict(status) | {"replicas": [wire.to_dict(replica) for replica in replicas]}
        for replica in fleet["replicas"]:
            replica["tokens_per_second"] = self._rates.get(replica["id"], 0)
        return fleet | {
            "now": time.time(),
            "model": self._balancer.model,
            "has_coordinator": has_coordinator,
            "queued": queued,
            "throughput": list(self._throughput),
            "updates": self._history["updates"],
        }


def _with_the_lost(linked: Iterable[ReplicaStatus], lost_ids: Iterable[str]) -> list[ReplicaStatus]:
    """Returns one status for each id. A replica that has been started again takes the place of its lost self."""
    by_id = {name: ReplicaStatus(id=name, state=ReplicaState.LOST) for name in lost_ids}
    for status in sorted(linked, key=lambda status: status.state != ReplicaState.LOST):
        by_id[status.id] = status
    return sorted(by_id.values(), key=lambda status: (len(status.id), status.id))


def _policy(page: str) -> str:
    """A Content-Security-Policy that allows only the page's own script and style, and requests to its server."""
    rules = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
    return "; ".join(rules)
