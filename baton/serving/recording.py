"""Joins the routes and kept sets that a call's attempts send, without decoding them."""

from baton.v1 import common_pb2, rollout_pb2


class Recording:
    """The routes always cover one range of positions, and a position keeps the route that came first.

    An attempt asks for the routes from the end of that range on. So it also fills in any that are missing.
    """

    def __init__(self) -> None:
        self.routes_end: int | None = None
        self._routes = common_pb2.Routes()
        self._experts = bytearray()
        self._set_sizes = bytearray()
        self._set_members = bytearray()

    def add(self, progress: rollout_pb2.Progress) -> None:
        if progress.HasField("routes"):
            self._add_routes(progress.routes)
        if progress.HasField("kept_sets"):
            self._set_sizes += progress.kept_sets.sizes
            self._set_members += progress.kept_sets.token_ids

    def write_to(self, response: rollout_pb2.GenerateResponse) -> None:
        if self.routes_end is not None:
            response.routes.CopyFrom(self._routes)
            response.routes.experts = bytes(self._experts)
        if self._set_sizes:
            response.kept_sets.sizes = bytes(self._set_sizes)
            response.kept_sets.token_ids = bytes(self._set_members)

    def _add_routes(self, routes: common_pb2.Routes) -> None:
        if self.routes_end is None:
            self.routes_end = routes.start
            self._routes.CopyFrom(routes)
            self._routes.ClearField("experts")
        if routes.start == self.routes_end:
            experts = routes.experts
            self._experts += experts
            self.routes_end += len(experts) // (routes.layers * routes.choices * routes.width)
