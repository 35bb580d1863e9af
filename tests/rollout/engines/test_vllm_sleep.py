"""vLLM's CPU build ignores sleep, so the calls that a GPU would depend on are checked one by one."""

from types import SimpleNamespace
from unittest import mock

import pytest

from baton.weights.snapshot.layout import Layout
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.vllm_engine import VllmEngine

LOAD = ["collective_rpc", "update_weight_version"]


@pytest.mark.parametrize(
    ("before", "after", "lora_rank", "level", "between"),
    [
        (0, 0, 0, 1, []),
        (0, 5, 0, 1, LOAD),
        (5, 5, 0, 2, ["collective_rpc", *LOAD]),
        (5, 6, 0, 2, ["collective_rpc", *LOAD]),
        (5, 5, 8, 1, []),
        (5, 6, 8, 1, LOAD),
    ],
)
async def test_weights_are_discarded_only_if_a_load_follows_and_the_cache_wakes_last(
    before, after, lora_rank, level, between
):
    served = SimpleNamespace(prompts=SimpleNamespace(processor=None), own_adapter=list)
    engine = VllmEngine(served, ReplicaConfig(sleep_mode=True), None)
    engine._llm = llm = mock.AsyncMock(**{"collective_rpc.return_value": []})
    engine._version, engine._max_lora_rank = before, lora_rank
    snapshot = SimpleNamespace(info=SimpleNamespace(version=after), layout=Layout([]), slot=SimpleNamespace(path=""))
    await engine.sleep()
    await engine.wake(snapshot if after else None)
    calls = llm.method_calls
    if level == 2:
        assert calls.pop(0) == mock.call.collective_rpc("baton_save_loose_tensors")
        assert calls[2] == mock.call.collective_rpc("baton_restore_loose_tensors")
    first, second, *middle, last = calls
    assert [first, second, last] == [
        mock.call.sleep(level=level),
        mock.call.wake_up(["weights"]),
        mock.call.wake_up(["kv_cache"]),
    ]
    assert [name for name, _, _ in middle] == between
