"""Runs a replica (one inference engine) as a service, with gRPC and HTTP listeners."""

import contextlib
import functools
import secrets

from baton.runtime import addresses, tasks
from baton.runtime.device import visible_gpus
from baton.runtime.events import announce
from baton.runtime.limits import timeouts
from baton.serving.grpc_server import grpc_listener
from baton.serving.http.app import create_app
from baton.serving.http.generation_routes import GENERATION_ROUTERS, monitor_of
from baton.serving.http.listener import http_listener
from baton.serving.http.service_routes import SERVICE_ROUTERS
from baton.types import ModelSource
from baton.v1 import common_pb2
from baton.weights.snapshot import sharing
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import choose_engine, create_engine
from baton_rollout.engines.vllm_start import StartHistory
from baton_rollout.frontend import DirectFrontend, ReplicaRolloutService
from baton_rollout.membership import stay_member
from baton_rollout.replica import Replica
from baton_rollout.served_model import ServedModel
from baton_rollout.store import SnapshotStore
from baton_rollout.weights_service import WeightsService


async def serve(
    model: ModelSource,
    config: ReplicaConfig,
    *,
    coordinator: str | None,
    grpc: str,
    http: str,
    advertise: str | None,
    replica_id: str | None,
    replaces: str | None = None,
    insecure: bool = False,
) -> None:
    if coordinator is not None:
        addresses.split(coordinator)
    served = await tasks.in_daemon_thread(lambda: ServedModel.read(model, config))
    engine = choose_engine(config)
    store = SnapshotStore(served.layout, config.store_dir)
    identity = common_pb2.ReplicaStatus(
        id=replica_id or f"r-{secrets.token_hex(3)}",
        replaces=replaces or "",
        engine=engine,
        quantization=config.quantized_as if engine == "vllm" else "",
        model=model.name,
        incarnation=secrets.randbits(32),
        max_requests=config.max_requests or 0,
    )
    make_engine = functools.partial(create_engine, engine, served, config, history=StartHistory())
    # Without a coordinator no weight updates come, so serve the initial weights and skip the weight-reload check.
    floor = None if coordinator else 0
    check_reload = config.check_reload if coordinator else False
    replica = Replica(identity, served, store, make_engine, floor, check_reload)
    front = DirectFrontend(replica)
    weights = WeightsService(
        replica,
        [str(gpu.uuid) for gpu in visible_gpus()[: config.gpus]],
        node="" if config.store_dir else sharing.own_node(),
    )
    services = {"Rollout": ReplicaRolloutService(front, replica), "Weights": weights}

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(replica.close)
        stack.push_async_callback(weights.close)
        grpc = await stack.enter_async_context(grpc_listener(grpc, services, front.can_serve))
        routers = [*GENERATION_ROUTERS, *SERVICE_ROUTERS]
        app = create_app("Baton replica", routers, any_host=insecure, frontend=front, monitor=monitor_of(front))
        http = await stack.enter_async_context(http_listener(http, app))
        identity.address = addresses.advertised(grpc, advertise)
        await stack.enter_async_context(tasks.background(front.wake_on_changes()))
        if coordinator is not None:
            await stack.enter_async_context(tasks.background(stay_member(coordinator, replica, weights)))
        stack.callback(front.dispatcher.abort_all)
        announce("rollout", grpc=grpc, http=http)
        if coordinator is not None and (config.sleep_mode or replaces):
            # A trainer may be using this GPU, so no engine starts until the coordinator has said whether to sleep.
            # If there is none for as long as a sleep lasts, the other replicas have woken too.
            await replica.changed.until(lambda: replica.demands.floor is not None, timeouts().sleep)
        await replica.run()
