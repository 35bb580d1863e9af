"""Routes of mixtures with images or linear attention, as they are published, also after a sleep."""

import pytest

from baton import Sample
from baton_rollout.config import ReplicaConfig
from baton_trainer.types import TokenBatch
from tests.support import published, vision
from tests.support.backend import backend_of
from tests.support.lone_replica import lone_replica
from tests.support.parity import TOLERANCE

ON_CARD = [pytest.mark.card, pytest.mark.vllm, pytest.mark.long]


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=ON_CARD)])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
async def test_routes_cover_the_tokens_of_an_image(family, engine, tmp_path):
    published.PUBLISHED[family](tmp_path)
    images = [vision.png(0)]
    request = {"messages": [{"role": "user", "content": "what?"}], "images": images, "routes_from": 0}
    in_16_bits = (family, engine) == ("qwen3_5_moe", "vllm")  # Its CUDA kernels take no float32.
    config = ReplicaConfig(
        engine=engine, dtype="float16" if in_16_bits else "float32", max_model_len=256, sleep_mode=True
    )
    async with lone_replica(str(tmp_path), config) as lone:
        await lone.generate(request, max_tokens=2)
        async with lone.asleep():
            pass
        reply = await lone.generate(request, max_tokens=4)
        prompt = lone.served.prompts.expand(reply.prompt_ids, images)
    assert (reply.routes.start, reply.routes.end) == (0, len(prompt.token_ids) + 3)
    assert len(prompt.token_ids) > len(reply.prompt_ids)
    batch = TokenBatch.of([Sample(reply.prompt_ids, reply.token_ids, images=images, routes=reply.routes)])
    async with backend_of(tmp_path) as backend:
        assert await backend.forward(batch) == pytest.approx(reply.log_probs, abs=0.02 if in_16_bits else TOLERANCE)
