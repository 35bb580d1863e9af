"""Says whether a run will replay a mixture's routes."""

from collections.abc import Iterator

from baton.model.mixtures import is_mixture
from baton_launcher.planning.plan import Plan
from baton_rollout.engines.vllm_routes import why_no_routes


def describe_routing(plan: Plan) -> Iterator[str]:
    """Yields a line for a mixture. Raises ValueError if replay is required, and no routes would come."""
    config = plan.config
    setting = config.trainer.routing_replay
    if not (config.generates and is_mixture(plan.work.model)):
        return
    cause = None
    if setting is False:
        cause = "trainer.routing_replay is false"
    elif plan.engine == "vllm":
        cause = why_no_routes(plan.replica.vllm, bool(plan.placement.gpus))
    if cause and setting is True:
        raise ValueError(f"trainer.routing_replay: {cause}; set it to auto, or rollout.engine to transformers")
    if cause:
        yield f"routing replay: off, because {cause}"
    elif plan.engine is None:
        yield "routing replay: on, if the replicas record routes"
    else:
        yield "routing replay: on"
