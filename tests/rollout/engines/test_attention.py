"""The embedded engine's own attention against a plain pass over each row."""

import pytest
import torch
import transformers

from baton.model.mixtures import RouteRecorder
from baton_rollout.engines.batch import KvBatch, speed_up_decoding
from tests.support.models import SIZES

KINDS = {"llama": {}, "mistral": {"sliding_window": 3}, "granite": {"attention_multiplier": 0.7}}


@pytest.mark.parametrize("rows", [[[5, 6, 7, 8, 9]], [[5, 6, 7, 8, 9], [3, 4]]], ids=["alone", "padded"])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_decoding_with_grouped_heads_gives_the_plain_logits(kind, rows):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = torch.stack([model(torch.tensor([row])).logits[0, -1] for row in rows])
    speed_up_decoding(model)
    assert model.config._attn_implementation != "sdpa"
    batch = KvBatch(model, RouteRecorder(model))
    batch.add([row[:-1] for row in rows])
    torch.testing.assert_close(batch.step([row[-1] for row in rows]), expected, atol=1e-4, rtol=0)
