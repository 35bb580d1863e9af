"""Commands that act on a running fleet."""

import asyncio
import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton import FleetClient, wire
from baton.clients.coordinator import fleet_status
from baton.clients.fleet import is_named
from baton.errors import printable
from baton.types import Interrupt, ModelSource
from baton.weights.transports import TRANSPORT_CHOICES
from baton_launcher.cli.service_commands import Coordinator, Revision, TrustRemoteCode
from baton_launcher.deploy.run_files import latest_coordinator

commands = typer.Typer()
LatestCoordinator = Annotated[
    str | None, typer.Option(metavar="ADDR", help="Default: that of the latest `baton up` under runs/.")
]


@commands.command()
def push(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face name.")],
    coordinator: Coordinator,
    global_steps: Annotated[int | None, typer.Option(help="The label for these weights.")] = None,
    interrupt: Annotated[str, typer.Option(help="abort, keep or drain.")] = "abort",
    transport: Annotated[str, typer.Option(help=f"One of {', '.join(TRANSPORT_CHOICES)}.")] = "auto",
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Publish a saved model's weights to every replica."""
    Interrupt.parse(interrupt)
    from baton.model.pretrained import load_model
    from baton.weights.sending.publisher import WeightPublisher

    with WeightPublisher(coordinator, transport) as publisher:
        weights = load_model(ModelSource(model, revision, trust_remote_code))
        report = publisher.update_weights(weights, global_steps, interrupt)
    print(f"version {report.version}: sent {report.bytes_sent / 1e6:.1f} MB over {report.transport}")
    for replica in report.replicas:
        timing = f"staged in {replica.stage_seconds:.2f} s, paused for {replica.pause_seconds:.2f} s"
        print(printable(f"  {replica.id} {replica.outcome}: {replica.error or timing}"))
    for address in report.unacknowledged_balancers:
        print(printable(f"  balancer {address} did not acknowledge it"))


@commands.command()
def sleep(
    coordinator: LatestCoordinator = None,
    seconds: Annotated[float, typer.Option(help="They wake by themselves after this long.")] = 3600,
    replica: Annotated[list[str] | None, typer.Option(metavar="ID", help="Repeatable. Default: all.")] = None,
) -> None:
    """Make replicas free their GPU memory. Requests go on at the others, or wait if all sleep."""
    coordinator = coordinator or latest_coordinator()
    if replica:
        _require_members(coordinator, replica)
    FleetClient(coordinator).sleep(seconds, replicas=replica or None)
    who = f"of the replicas, {', '.join(replica)} will" if replica else "the replicas"
    print(printable(f"{who} sleep, for at most {seconds:g} s"))


def _require_members(coordinator: str, names: list[str]) -> None:
    members = asyncio.run(fleet_status(coordinator)).replicas
    for name in names:
        if not any(is_named(member, [name]) for member in members):
            known = ", ".join(member.id for member in members) or "none"
            raise ValueError(printable(f"--replica: the fleet has no replica {name!r}; it has {known}"))


@commands.command()
def wake(coordinator: LatestCoordinator = None) -> None:
    """Make every sleeping replica load its latest weights and serve again."""
    FleetClient(coordinator or latest_coordinator()).wake()
    print("the replicas are awake")


@commands.command()
def status(
    coordinator: LatestCoordinator = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show the fleet: its version, and each replica's state and load."""
    fleet = wire.to_dict(asyncio.run(fleet_status(coordinator or latest_coordinator())))
    if as_json:
        print(json.dumps(fleet, indent=2))
        return
    print(f"version {fleet['version']}, global_steps {json.dumps(fleet['global_steps'])}")
    if fleet["needs_publish"]:
        print("no replica holds this version; nothing is served until weights are published again")
    unheard = fleet["unheard_replicas"]
    if unheard:
        print(f"{unheard} replicas have not reported since the coordinator started, and may hold a later version")
    for role in ("balancers", "trainers"):
        print(printable(f"{role}: {', '.join(fleet[role]) or 'none'}"))
    columns = ("id", "state", "version", "global_steps", "in_flight", "engine")
    table = Table(*columns, box=None, pad_edge=False)
    for replica in fleet["replicas"]:
        table.add_row(
            *(Text("-" if replica[column] is None else printable(str(replica[column]))) for column in columns)
        )
    Console().print(table)
