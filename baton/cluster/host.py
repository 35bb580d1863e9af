"""The Ray actor that holds one worker of a group."""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

import ray

from baton import addresses
from baton.process.reaper import reap_descendants_on_exit
from baton.timeouts import timeouts


class Host:
    def __init__(self, env: Mapping[str, str]) -> None:
        os.environ.update(env)
        reap_descendants_on_exit()
        self._failure: Exception | None = None

    def open_store(self) -> str:
        from baton.rendezvous import host_store

        host = ray.util.get_node_ip_address()
        self._store = host_store(host, timeouts().startup)
        return addresses.join(host, self._store.port)

    def build(self, store: str | None, rank: int, size: int, worker: type | str, *args: Any) -> None:
        try:
            if store is not None:
                from baton.rendezvous import dial_store, join_default_group

                join_default_group(dial_store(store, timeouts().startup) if rank else self._store, rank, size)
            self._worker = (pkgutil.resolve_name(worker) if isinstance(worker, str) else worker)(*args)
        except Exception as error:
            self._failure = error
            raise

    def call(self, method: str, *args: Any) -> Any:
        if self._failure is not None:
            raise self._failure
        return getattr(self._worker, method)(*args)
