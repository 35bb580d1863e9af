"""What a replica asks of vLLM at a start, and what it gives up when vLLM refuses."""

import logging
from dataclasses import dataclass

from baton_rollout.engines.vllm_failures import Failure

log = logging.getLogger(__name__)


@dataclass
class StartHistory:
    """What a replica's earlier starts of vLLM have shown. It outlives an engine, so a restart makes one attempt."""

    why_no_lora: str = ""
    why_no_expert_lora: str = ""
    refuses_routes: bool = False
    # A hybrid's largest batch, if its recurrent states leave no room for the batch that was asked for.
    max_batch: int | None = None
    # The KV cache on each GPU of the first engine that started.
    cache_bytes: int | None = None


@dataclass(frozen=True)
class Attempt:
    """What one attempt to start vLLM asks for, of the things that a replica can do without."""

    lora_rank: int
    adapts_experts: bool
    records_routes: bool
    # A model that is an adapter's folder cannot run without LoRA.
    needs_lora: bool


def batch_for_states(blocks: int) -> int:
    """Returns a hybrid's batch for a cache of so many blocks. The next start may measure a little less memory."""
    return max(1, blocks * 9 // 10)


def give_way(attempt: Attempt, failure: Failure, history: StartHistory) -> bool:
    """If `failure` refuses something that the replica can do without, notes that in `history` and returns True."""
    blocks = failure.state_blocks
    if blocks and (history.max_batch is None or blocks < history.max_batch):
        history.max_batch = batch_for_states(blocks)
        log.warning(
            "vLLM has room for only %d recurrent states, and is started again with a batch of %d; "
            "rollout.vllm.max_num_seqs=%d would save this second start",
            blocks,
            history.max_batch,
            history.max_batch,
        )
    elif attempt.records_routes and failure.is_about_routes:
        history.refuses_routes = True
        log.warning("vLLM records no routes for this model, and is started without: %s", failure.message)
    elif attempt.adapts_experts and failure.is_about_lora:
        history.why_no_expert_lora = f"vLLM cannot adapt this model's experts: {failure.message}"
        log.warning("vLLM cannot adapt this model's experts, and is tried without: %s", failure.message)
    elif attempt.lora_rank and failure.is_about_lora and not attempt.needs_lora:
        history.why_no_lora = "vLLM cannot run this model with LoRA here; the replica's log says why"
        log.warning("vLLM cannot run this model with LoRA, and is tried without: %s", failure.message)
    else:
        return False
    return True
