"""What a run concludes from the replicas' scores. The scores are made up, so that each case is exact."""

import asyncio
import contextlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from baton import BatonError, Span
from baton.v1 import common_pb2, weights_pb2
from baton_trainer.run.comparison import ReplicaComparison
from tests.support import models
from tests.support.groups import config

NOISE = 0.03
FP8_NOISE = 0.15  # SmolLM2-135M's gap is between 0.12 and 0.18 from one version to the next.


class Scene:
    """It stands for the trainer, the fleet and the run. The weights of step N have the version N + 1."""

    def __init__(self, replicas, **settings):
        self.step = 0
        self.log_prob = -3.0
        self.gaps = dict.fromkeys(replicas, NOISE)  # A number, or one for each of a response's tokens.
        self.next_gaps = defaultdict(list)  # These are used first, once each.
        self.quarantined = {}
        self.quantizing = set()
        self.config = config(**settings)
        self.said = []
        self.display = SimpleNamespace(say=self.said.append)
        self.activities = []
        self.comparison = ReplicaComparison(
            self.config, self, self, models.tiny_tokenizer(), self, self, self.display, self.activities.append
        )

    async def forward(self, batch, role, temperature):
        return np.full(batch.offsets[-1], self.log_prob, np.float32)

    async def score(self, request):
        answers = []
        for name, gap in self.gaps.items():
            gaps = self.next_gaps[name].pop(0) if self.next_gaps[name] else gap
            status = common_pb2.ReplicaStatus(
                id=name, version=self.step + 1, global_steps=self.step, quarantine=self.quarantined.get(name, "")
            )
            status.quantization = "fp8" if name in self.quantizing else ""
            log_probs = self.log_prob - np.resize(gaps, sum(len(row.token_ids) for row in request.responses))
            answers.append(weights_pb2.Scores(status=status, log_probs=log_probs, dtype="bfloat16"))
        return answers

    async def quarantine(self, replica, cause):
        self.quarantined[replica] = cause

    async def committed_version(self):
        return self.step + 1

    async def give_turn_to_trainer(self):
        """There is no GPU to hand over."""

    wake_replicas = give_turn_to_trainer

    async def take_step(self, **gaps):
        self.step += 1
        self.gaps |= gaps
        await self.comparison.follow_update(asyncio.Future())
        await self.comparison.before_training()

    def distrusted_steps(self, replica):
        spans = [Span(0, 1, step + 1, step, replica, False) for step in range(self.step + 1)]
        return [span.global_steps for span in spans if self.comparison.distrusts(span)]

    @contextlib.asynccontextmanager
    async def started(self):
        async with self.comparison.watching():
            await self.comparison.compare_first()
            yield self


async def test_the_wait_for_the_replicas_scores_is_not_shown_as_one_for_rollouts():
    async with Scene(["a"]).started() as scene:
        await scene.take_step()
    assert scene.activities == ["checking the replicas", "waiting for rollouts"]


async def test_flipped_experts_a_surer_model_and_one_bad_reading_raise_no_alarm():
    async with Scene(["a", "b"]).started() as scene:
        await scene.take_step(a=[NOISE] * 5 + [4.0] * 3)
        scene.next_gaps["a"] = [2.0]
        await scene.take_step()
        scene.next_gaps |= {"a": [2.0], "b": [2.0]}
        await scene.take_step()
        await scene.take_step(a=5.9 * NOISE, b=6.1 * NOISE)
        scene.log_prob *= 4
        await scene.take_step(a=12 * NOISE, b=12 * NOISE)
    assert (scene.said, scene.quarantined, scene.distrusted_steps("a")) == ([], {}, [])


@pytest.mark.parametrize("gap", [0.5, np.nan])
async def test_tokens_are_left_out_from_the_last_agreement_to_the_next(gap):
    async with Scene(["a", "b"]).started() as scene:
        await scene.take_step()
        await scene.take_step(b=gap)
        assert "step 2" in scene.quarantined["b"]
        scene.gaps["b"] = NOISE
        await scene.comparison.before_training()
        assert scene.quarantined["b"], "tokens of the same version could not be told from the bad ones"
        await scene.take_step()
    assert scene.quarantined == {"b": ""}
    assert (scene.distrusted_steps("a"), scene.distrusted_steps("b")) == ([], [1, 2])


async def test_a_replica_that_is_wrong_at_the_start_or_joins_so_sets_no_noise():
    scene = Scene(["a", "b"])
    scene.gaps["a"] = 0.25
    async with scene.started():
        await scene.take_step(late=0.25)
    assert sorted(scene.quarantined) == ["a", "late"]
    assert scene.distrusted_steps("late") == [0, 1]


async def test_a_drift_of_every_replica_stops_the_run_and_its_resumption():
    async with Scene(["a", "b"]).started() as scene:
        with pytest.raises(BatonError, match=r"\(a, b\).*step 1.* 0.25 apart, where 0.18 .* 0.03 apart at the start"):
            await scene.take_step(a=0.25, b=0.28)
    assert scene.quarantined == {}
    for settings, outcome in [({}, pytest.raises(BatonError)), ({"dtype": "float32"}, contextlib.nullcontext())]:
        resumed = Scene(["a"], trainer=settings)
        resumed.gaps["a"] = 0.25
        resumed.comparison.restore(scene.comparison.state())
        with outcome:
            await resumed.comparison.compare_first()


async def test_replicas_in_fp8_have_their_own_noise_and_one_that_misses_an_update_departs():
    scene = Scene(["a", "b"])
    scene.quantizing = {"a", "b"}
    scene.gaps = dict.fromkeys(scene.gaps, FP8_NOISE)
    async with scene.started():
        await scene.take_step(a=0.12, b=0.18)
        assert not scene.quarantined
        await scene.take_step(b=1.0)
    assert list(scene.quarantined) == ["b"]


async def test_a_replica_in_fp8_that_joins_turns_the_correction_on_and_loosens_no_other_limit():
    scene = Scene(["a", "b"])
    scene.gaps = dict.fromkeys(scene.gaps, 0.02)
    scene.quantizing = {"late"}
    async with scene.started():
        assert scene.config.batch.anchor == "rollout"
        await scene.take_step(late=FP8_NOISE)
        await scene.take_step(b=FP8_NOISE)
    assert list(scene.quarantined) == ["b"]
    assert scene.config.batch.anchor == "trainer"
    assert sum("quantized to fp8" in line for line in scene.said) == 1


async def test_a_run_that_resumes_in_fp8_measures_its_noise_again():
    async with Scene(["a"]).started() as scene:
        saved = scene.comparison.state()
    resumed = Scene(["a"])
    resumed.quantizing = {"a"}
    resumed.gaps["a"] = 0.1
    resumed.comparison.restore(saved)
    await resumed.comparison.compare_first()
    assert resumed.comparison.take_metrics()["logprob_gap/numerical_limit"] == pytest.approx(0.6, rel=1e-3)
