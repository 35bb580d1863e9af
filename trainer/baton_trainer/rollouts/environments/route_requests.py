"""Asks the replicas for a mixture's routes, and notices if none come."""

import logging
from collections.abc import Sequence

from baton import BatonError, Generation
from baton.replay import Routes
from baton_trainer.types import Segment, last_leading_to

log = logging.getLogger(__name__)


class RouteRequests:
    """A run that replays routes has one. With `is_required`, a reply without routes stops the run."""

    def __init__(self, is_required: bool) -> None:
        self._is_required = is_required
        self._has_warned = False

    def known_routes(
        self, turns: Sequence[Segment], prompt_ids: list[int], images: Sequence[bytes]
    ) -> tuple[Routes, ...]:
        """Returns the routes that a sample's earlier turns hold for a prompt's beginning, which are not sent again."""
        index = last_leading_to(turns, prompt_ids, images)
        return () if index is None else turns[index].routes

    def check(self, reply: Generation) -> None:
        if reply.routes is not None or not reply.spans:
            return
        lack = f"replica {reply.spans[-1].replica} records no routes"
        if self._is_required:
            raise BatonError(f"trainer.routing_replay: {lack}; set it to auto, or use another rollout.engine")
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s, so its tokens are trained without routing replay", lack)
