"""Commands that run one service. Each imports only what it runs, so the light ones load no torch."""

import json
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.model.tool_calls import PARSERS
from baton.runtime import addresses
from baton.runtime.access import Scope
from baton.runtime.addresses import ANY_LOOPBACK_PORT
from baton.types import ModelSource
from baton_launcher.cli.flags import settings_from, with_flags_of
from baton_launcher.config.overrides import validated
from baton_launcher.deploy import lifetime, service_set
from baton_launcher.deploy.supervisor import as_flags
from baton_launcher.machine import preflight
from baton_rollout.config import ReplicaConfig

commands = typer.Typer()

Coordinator = Annotated[str, typer.Option(metavar="ADDR", help="The coordinator's host:port.")]
Grpc = Annotated[str, typer.Option(metavar="ADDR", help="Where to listen for gRPC. Port 0 is any free one.")]
Http = Annotated[str, typer.Option(metavar="ADDR", help="Where to listen for HTTP. Port 0 is any free one.")]
Advertise = Annotated[str | None, typer.Option(metavar="HOST", help="The host that peers dial.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Without keys, allow any address and any Host header.")]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hugging Face Hub.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]


@commands.command()
def coordinator(grpc: Grpc = ANY_LOOPBACK_PORT, http: Http = ANY_LOOPBACK_PORT, insecure: Insecure = False) -> None:
    """Run the coordinator, which tracks the replicas and directs weight updates."""
    preflight.check_listeners([(grpc, {Scope.CONTROL}), (http, {Scope.CONTROL})], insecure)
    from baton_coordinator.server import serve

    lifetime.run(serve(grpc, http, insecure))


@commands.command()
def sandboxes(socket: Annotated[Path, typer.Argument(help="The Unix socket to listen on.")]) -> None:
    """Start sandboxes for runs that have this socket as BATON_SANDBOX_SOCKET."""
    from baton_trainer.rollouts.sandboxes.service import serve

    lifetime.run(serve(socket))


@commands.command()
def balancer(
    coordinator: Coordinator,
    http: Http = ANY_LOOPBACK_PORT,
    grpc: Grpc = ANY_LOOPBACK_PORT,
    advertise: Advertise = None,
    tool_parser: Annotated[
        str, typer.Option(help="auto follows the chat template. See the manual for others.")
    ] = "auto",
    insecure: Insecure = False,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that share both ports.")] = 1,
    # A parent balancer passes SHARED_FOLDER/WORKER_INDEX to each worker process that it starts.
    worker_of: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a balancer: routing, resume, failover and the OpenAI routes."""
    addresses.split(coordinator)
    if tool_parser not in ("auto", *PARSERS):
        raise ValueError(f"--tool-parser must be auto or one of {', '.join(PARSERS)}, not {tool_parser!r}")
    if worker_of is None:
        preflight.check_listeners([(grpc, {Scope.GENERATION}), (http, {Scope.GENERATION})], insecure)
    if workers > 1 and worker_of is None:
        command = ["balancer", *as_flags(coordinator=coordinator, advertise=advertise, tool_parser=tool_parser)]
        command += as_flags(insecure=insecure)
        return lifetime.run(service_set.serve_balancer_workers(command, workers, grpc, http), spawns=True)
    import uvloop

    from baton_balancer.server import serve
    from baton_balancer.workers import BalancerWorker

    worker = BalancerWorker(int(worker_of.name), workers, worker_of.parent) if worker_of else None
    serving = serve(coordinator, grpc, http, advertise, tool_parser, worker, insecure)
    return lifetime.run(serving, new_loop=uvloop.new_event_loop)


@commands.command()
@with_flags_of(ReplicaConfig)
def rollout(
    model: Annotated[str, typer.Option(help="A folder or a Hugging Face name.")],
    coordinator: Annotated[str | None, typer.Option(metavar="ADDR", help="Without it, serve alone.")] = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    replicas: Annotated[str, typer.Option(help="How many, or auto: one for each group of GPUs.")] = "1",
    grpc: Grpc = ANY_LOOPBACK_PORT,
    http: Http = ANY_LOOPBACK_PORT,
    advertise: Advertise = None,
    replica_id: Annotated[str | None, typer.Option("--id", help="Unique in the fleet. Default: random.")] = None,
    replaces: Annotated[
        str | None, typer.Option(metavar="ID", help="An order to sleep that names this id holds for the replica too.")
    ] = None,
    insecure: Insecure = False,
    # A parent passes its validated config to a replica that it starts, as JSON and in place of the flags.
    config_json: Annotated[str | None, typer.Option(hidden=True)] = None,
    **config_flags: Any,
) -> None:
    """Run a replica, or several."""
    from baton_launcher.machine.hardware import Machine

    config = validated(ReplicaConfig, json.loads(config_json) if config_json else settings_from(config_flags))
    source = ModelSource(model, revision, trust_remote_code)
    machine = Machine.read()
    preflight.check_replica(source, config, machine)
    groups = service_set.gpu_groups(replicas, config.gpus, machine.gpus)
    offered = [(grpc, {Scope.GENERATION, Scope.CONTROL}), (http, {Scope.GENERATION})]
    listeners = [(service_set.nth_address(at, index), scopes) for index in range(len(groups)) for at, scopes in offered]
    preflight.check_listeners(listeners, insecure)
    if len(groups) > 1:
        if replaces:
            raise ValueError("--replaces is for one replica; leave it out, or leave out --replicas")
        flags = as_flags(model=model, revision=revision, coordinator=coordinator, advertise=advertise)
        flags += as_flags(insecure=insecure, trust_remote_code=trust_remote_code)
        name = f"{replica_id or 'r-' + secrets.token_hex(3)}-"
        lifetime.run(
            service_set.serve_replicas(["rollout", *flags, config.as_flag()], name, groups, grpc, http), spawns=True
        )
        return
    from baton_rollout.server import serve

    serving = serve(
        source,
        config,
        coordinator=coordinator,
        grpc=grpc,
        http=http,
        advertise=advertise,
        replica_id=replica_id,
        replaces=replaces,
        insecure=insecure,
    )
    lifetime.run(serving, spawns=True)
