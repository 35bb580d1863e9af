"""The estimate of a rank's memory, against torch's memory tracker."""

import pytest

from baton_trainer.backend.memory import Samples
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from tests.support import models
from tests.support.backend import backend_of
from tests.support.tracked_memory import CASES, at_real_sizes, estimated_peak, tracked_peak

# Each case compiles for half a minute, so only these run with the quicker tests.
_QUICK = ("dense", "spread experts", "hybrid")


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(_QUICK, marks=pytest.mark.slow, id="one of each kind"),
        pytest.param([name for name in CASES if name not in _QUICK], marks=pytest.mark.long, id="the others"),
    ],
)
def test_it_is_within_15_percent_at_real_widths(names, tmp_path):
    """With four layers, the fewest in which a hybrid has both kinds. `make bench ARGS=estimate` has all layers."""
    found = dict(at_real_sizes(tmp_path, names, num_hidden_layers=4))
    assert {name: estimated / tracked for name, (estimated, tracked) in found.items()} == pytest.approx(
        dict.fromkeys(names, 1), abs=0.15
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"gradient_checkpointing": True}),
        ("llama", {"lora": {"rank": 8}}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"lora": {"rank": 32}}),
    ],
)
async def test_it_is_within_15_percent_of_a_real_small_run(kind, settings, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_hidden_layers": 4}
    folder = models.save_tiny(kind, tmp_path, **sizes)
    spec = BackendSpec(folder, TrainerConfig(dtype="float32", micro_batch_tokens=512, **settings))
    async with backend_of(folder):  # This joins the process group.
        samples = Samples(prompt=16, response=240, group_size=1, groups=2)
        assert estimated_peak(spec, samples) == pytest.approx(tracked_peak(spec, samples), rel=0.15)
