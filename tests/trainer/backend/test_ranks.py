"""The backend on several gloo ranks. The checks are in `ranks_script`, and each launch runs all of its own."""

import pytest

from tests.support import families, mixtures, models
from tests.support.backend import backend_of
from tests.support.services import torchrun
from tests.trainer.backend.ranks_script import CHECKS, continue_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name in ("llama", "qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "qwen3_vl"):
        families.FAMILIES[name](root / name)
    models.save_tiny("qwen3", root / "nine_heads", num_attention_heads=9, num_key_value_heads=3)
    models.save_tiny("qwen3_moe", root / "three_experts", num_experts=3)
    families.save_odd("qwen3_5_moe_text", root / "hybrid_experts")
    families.save_odd("gemma2", root / "capped")
    mixtures.save("glm4_moe", root / "selection_bias")
    return root


@pytest.fixture(scope="module")
def runs(root):
    """The run on four ranks comes first, since the others open its checkpoint."""
    return {ranks: torchrun(ranks, "tests.trainer.backend.ranks_script", root) for ranks in CHECKS}


@pytest.mark.parametrize(("ranks", "check"), [(ranks, check) for ranks in CHECKS for check in CHECKS[ranks]])
def test_on_every_rank(runs, ranks, check):
    passed = [line for line in runs[ranks].stdout.splitlines() if line.startswith(f"passed: {check};")]
    assert len(passed) == ranks, runs[ranks].stderr[-6000:]
    print(passed[0])


async def test_a_checkpoint_of_four_ranks_continues_on_one(runs, root):
    async with backend_of(root / "qwen3_moe") as backend:
        await continue_checkpoint(backend, root)
