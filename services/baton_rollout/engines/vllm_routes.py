"""Has vLLM record a mixture's routes wherever it can."""

import logging
from collections.abc import Mapping
from typing import Any

from baton.errors import one_line

log = logging.getLogger(__name__)

OPTION = "enable_return_routed_experts"


def why_no_routes(options: Mapping[str, Any], on_gpu: bool) -> str | None:
    """Returns why vLLM records no routes with these engine arguments, as far as that shows without vLLM."""
    if not on_gpu:
        return "vLLM's CPU build records no routes"
    for name in (OPTION, "enable_prefix_caching"):
        if options.get(name) is False:
            return f"rollout.vllm.{name} is false"
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if options.get(f"{kind}_parallel_size", 1) > 1:
            return f"vLLM records no routes with {kind}_parallel_size above 1"
    return None


def engine_config(options: Mapping[str, Any], usage: Any, with_routes: bool) -> Any:
    """Returns vLLM's config. If it is refused only for the routes, it is made without them."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    refusal = None
    if with_routes and OPTION not in options:
        try:
            return AsyncEngineArgs(**{**options, OPTION: True}).create_engine_config(usage)
        except ValueError as error:
            refusal = one_line(error)
    config = AsyncEngineArgs(**options).create_engine_config(usage)
    if refusal:
        log.warning("vLLM records no routes for this model: %s", refusal)
    return config
