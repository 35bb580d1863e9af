"""An update in which the publisher, both helpers and the engine are each slow to page-lock their slot."""

import pytest

from tests.support.checks import COLLECTIVE, assert_serves
from tests.support.phases import Phases
from tests.support.publisher_process import PublisherProcess, weights_for
from tests.support.services import Fleet

pytestmark = pytest.mark.slow

ON_VLLM = [pytest.mark.vllm, pytest.mark.long, pytest.mark.also_on_card]
LOCK_SECONDS = 4
ENV = {"PHASES_MAPPING_SECONDS": str(LOCK_SECONDS), "BATON_TRANSFER_SECONDS": str(LOCK_SECONDS - 1)}


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=ON_VLLM)])
def test_a_slow_lock_is_outside_the_pause_and_a_buckets_deadline(engine, llama, base, tmp_path):
    with Phases() as phases, Fleet(tmp_path, llama, engine, ENV | phases.env).with_replicas(1) as fleet:
        report = PublisherProcess(fleet).publish(1, transport=COLLECTIVE)
        assert report.get("transport") == COLLECTIVE, report
        [outcome] = report["replicas"]
        assert outcome["pause_seconds"] < LOCK_SECONDS < outcome["stage_seconds"]
        assert_serves(fleet.replicas["r0"], report["version"], weights_for(base, 1))
