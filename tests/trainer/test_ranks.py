"""The trainer's worker on two FSDP ranks and on one. The checks are in `ranks_script`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_trainer.service.batching import plan_micro_batches
from tests.support.services import torchrun
from tests.trainer.ranks_script import CHECKS


@pytest.fixture(scope="module")
def runs(llama, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")
    return {ranks: torchrun(ranks, "tests.trainer.ranks_script", llama, scratch) for ranks in (2, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize("check", [each.__name__ for each in CHECKS])
def test_on_every_rank(runs, ranks, check):
    assert runs[ranks].stdout.count(f"passed: {check}\n") == ranks, runs[ranks].stderr[-6000:]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 1000), st.booleans())
def test_micro_batches_hold_every_sample_once_within_the_budget_and_ranks_are_balanced(lengths, ranks, budget, packed):
    plan = plan_micro_batches(lengths, ranks, budget, packed)
    assert len({len(share) for share in plan}) == 1
    assert sorted(index for share in plan for batch in share for index in batch) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in batch] for share in plan for batch in share if len(batch) > 1):
        assert (sum(sizes) if packed else max(sizes) * len(sizes)) <= budget
    loads = [sum(lengths[index] for batch in share for index in batch) for share in plan]
    assert max(loads) - min(loads) <= max(lengths)
