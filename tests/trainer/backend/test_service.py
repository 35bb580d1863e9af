"""The trainer's gRPC service, in this process. Bad calls get a clear error, and cost it nothing."""

import contextlib
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest

from baton import BatonError, Sample, TrainerClient
from baton.clients.trainer import EncodedSample, _parts
from baton.runtime import rpc, tasks
from baton.runtime.limits import Limits
from baton.v1 import trainer_pb2, trainer_pb2_grpc
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.service.remote import RemoteBackend
from baton_trainer.backend.service.server import trainer_service
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LossConfig, TrainerConfig
from baton_trainer.types import Loss, SegmentTokens, TokenBatch
from tests.support import models
from tests.support.backend import NO_COORDINATOR
from tests.support.local_rank import in_process

GOOD = Sample([0, 5], [6, 7], [-5.0, -5.0], [1.0, 1.0])
OTHER = Sample([0, 5], [8, 9, 10], [-5.0] * 3, [-1.0] * 3)
LARGE = Sample([0], [5] * 1000, [0.0] * 1000, [0.0] * 1000)
TRAINER = TrainerConfig(dtype="float32")


@contextlib.asynccontextmanager
async def serving(folder, **settings):
    backend = RankBackend(BackendSpec(folder, TRAINER, **settings), in_process(NO_COORDINATOR))
    async with trainer_service(backend, NO_COORDINATOR, "127.0.0.1:0", "127.0.0.1:0") as addresses:
        yield addresses["grpc"]


@pytest.fixture
async def address(llama):
    async with serving(llama) as address:
        yield address


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.train_step([]), "there are none"),
        (lambda t: t.train_step([GOOD, Sample([0], [320], [0.0], [0.0])]), "sample 1: token id 320"),
        (lambda t: t.train_step([Sample([0], [-1])]), "sample 0"),
        (lambda t: t.train_step([*[LARGE] * 1000, Sample([0], [-1])]), "sample 1000"),
        (lambda t: t.train_step([Sample([0], [320]), *[LARGE] * 5000]), "sample 0: token id 320"),
        (lambda t: t.train_step([Sample([0], [5, 6], [0.0], [0.0, 0.0])]), "log_probs has 1 values for 2"),
        (lambda t: t.train_step([GOOD], kl_coefficient=1), "reference_log_probs has 0 values"),
        (lambda t: t.train_step([GOOD], temperature=0), "temperature"),
        (lambda t: t.train_step([GOOD], learning_rate=math.nan), "learning_rate"),
        (lambda t: t.train_step([GOOD], loss={"function": "mine.py:run"}), "is not built in"),
        (lambda t: t.train_step([GOOD], loss={"clip": 1}), "loss.clip: unknown key"),
        (lambda t: t.train_step([GOOD], loss={"clip_dual": 0.5}), "loss.clip_dual"),
        (lambda t: t.train_step([GOOD], loss={"function": "sapo", "clip_low": 0.1}), "loss.clip_low: not read"),
        (lambda t: t.forward_backward([GOOD], role="reference"), "role must be one of policy, critic"),
        (
            lambda t: t.forward_backward([GOOD, dataclasses.replace(GOOD, loss_weights=[1, 1])]),
            "sample 0: loss_weights",
        ),
        (lambda t: t.optim_step(-1), "learning_rate"),
        (lambda t: t.compute_log_probs([Sample([0] * models.CONTEXT, [5])]), "exceed the context"),
        (lambda t: t.compute_log_probs([Sample([0], [5], images=[b"x"])]), "takes no images"),
        (lambda t: t.compute_log_probs([GOOD], reference=True), "no reference"),
        (lambda t: t.compute_values([GOOD]), "no critic"),
        (lambda t: t.update_weights(1, interrupt="later"), "interrupt must be"),
        (lambda t: t.save_model("."), "new or empty"),
        (lambda t: t.save_model("s3://bucket/model"), "not a URL"),
        (lambda t: t.save_checkpoint("gs://bucket/step"), "not a URL"),
        (lambda t: t.load_checkpoint("s3://bucket/step"), "not a URL"),
        (lambda t: t.load_checkpoint("absent"), "is not a checkpoint"),
    ],
)
async def test_a_bad_call_is_refused_with_the_cause(address, call, cause):
    async with TrainerClient(address) as trainer:
        await trainer.train_step([GOOD])
        before = await trainer.describe()
        with pytest.raises(BatonError, match=cause) as refusal:
            await call(trainer)
        assert refusal.value.code == "invalid_request"
        assert await trainer.describe() == before


async def test_a_step_that_is_not_finite_is_counted_and_changes_nothing(address):
    async with TrainerClient(address) as trainer:
        before = await trainer.compute_log_probs([GOOD])
        assert (await trainer.train_step([Sample([0], [5], [-5.0], [math.nan])]))["skipped"] == 1
        assert await trainer.compute_log_probs([GOOD]) == before


async def test_gspo_keeps_a_negative_sample_that_the_engine_scored_a_little_higher(address):
    async with TrainerClient(address) as trainer:
        [own] = await trainer.compute_log_probs([OTHER])
        sample = dataclasses.replace(OTHER, log_probs=[value + 0.002 for value in own])
        metrics = await trainer.train_step([sample], learning_rate=0, loss={"function": "gspo"})
        assert metrics["ratio/clipped"] == 0
        assert metrics["grad_norm"] > 0
        sample = dataclasses.replace(sample, anchor_log_probs=sample.log_probs)
        metrics = await trainer.train_step([sample], learning_rate=0, loss={"function": "gspo"})
        assert (metrics["ratio/clipped_negative"], metrics["grad_norm"]) == (1, 0)


async def test_a_run_on_the_fleets_trainer_keeps_the_anchor_that_it_chose(address):
    ones = np.ones(2, np.float32)
    segment = SegmentTokens(np.array([0, 5], np.int32), np.array([6, 7], np.int32), ())
    batch = TokenBatch.of([segment], log_probs=-ones, advantages=-ones, loss_mask=ones > 0, loss_weights=ones)
    async with contextlib.aclosing(RemoteBackend(address)) as backend:
        metrics = await backend.forward_backward(batch, Loss(LossConfig(function="gspo")))
    assert metrics["ratio/clipped_negative"] == 1


async def test_train_step_is_two_verbs(llama):
    async def in_one_call(trainer):
        return await trainer.train_step([GOOD, OTHER], learning_rate=0.01)

    async def in_parts(trainer):
        for sample in (GOOD, OTHER):
            weights = [1 / 5] * len(sample.response_ids)
            await trainer.forward_backward([dataclasses.replace(sample, loss_weights=weights)])
        return await trainer.optim_step(0.01)

    found = []
    for step in (in_one_call, in_parts):
        async with serving(llama) as address, TrainerClient(address) as trainer:
            norm = (await step(trainer))["grad_norm"]
            rows = await trainer.compute_log_probs([GOOD, OTHER])
            found.append([norm, *rows[0], *rows[1]])
    assert found[1] == pytest.approx(found[0], rel=1e-3)


async def test_a_sample_with_a_field_that_the_trainer_does_not_know_is_refused(llama):
    sample = trainer_pb2.Sample(prompt_ids=[0], response_ids=[5])
    sample.MergeFromString(b"\x32\x01\x00")  # Field 6, with one false.
    request = trainer_pb2.ForwardBackwardRequest(part={"samples": [sample], "last": True})
    async with serving(llama) as address, rpc.channel(address) as channel:
        with pytest.raises(BatonError, match="sample 0: it has a field"), rpc.calling("trainer"):
            await trainer_pb2_grpc.TrainerStub(channel).ForwardBackward(iter([request]))


@pytest.mark.parametrize(
    "settings",
    [{"config_overrides": {"max_position_embeddings": 2 * models.CONTEXT}}, {"max_model_len": 2 * models.CONTEXT}],
)
async def test_a_context_that_the_replicas_extend_can_be_trained_on(llama, settings):
    async with serving(llama, **settings) as address, TrainerClient(address) as trainer:
        assert (await trainer.train_step([Sample([5] * models.CONTEXT, [6], [-5.0], [1.0])]))["skipped"] == 0


def test_an_image_is_sent_once_and_a_large_batch_in_parts():
    images = [bytes([number]) * 2**20 for number in range(16)]
    parts = list(_parts(EncodedSample([0], [5], [image], {}, None, None) for image in images for _ in range(8)))
    assert [image for part in parts for image in part.images] == images
    assert max(part.ByteSize() for part in parts) < 6 * 2**20
    assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]


async def test_a_batch_past_the_limit_is_refused(address, monkeypatch):
    monkeypatch.setattr("baton_trainer.backend.service.batches.limits", lambda: Limits(batch_megabytes=1))
    async with TrainerClient(address) as trainer:
        with pytest.raises(BatonError, match="BATON_MAX_BATCH_MEGABYTES"):
            await trainer.train_step([LARGE] * 2000)


@pytest.mark.long
async def test_a_batch_of_over_2_gb_is_trained_on(address):
    """No gRPC message can hold it. Its bulk is columns, since this many tokens would take a CPU for hours."""
    segments = [SegmentTokens(np.array([0, number]), np.arange(1000) % 200) for number in range(128)]
    column = np.full(128_000, -5, np.float32)
    columns = dict.fromkeys(["log_probs", "advantages", *(f"extra {number}" for number in range(4400))], column)
    assert sum(each.nbytes for each in columns.values()) > 2**31
    async with contextlib.aclosing(RemoteBackend(address)) as remote:
        assert (await remote.forward_backward(TokenBatch(segments, columns), Loss()))["tokens"] == 128_000


async def test_a_claim_is_for_one_run_and_discards_nothing_of_a_users(address, llama, tmp_path):
    (shared := tmp_path / "loss.py").touch()
    spec = BackendSpec(llama, TRAINER)

    @contextlib.asynccontextmanager
    async def claim(spec, shared_file):
        async with contextlib.aclosing(RemoteBackend(address)) as remote, remote.claimed(spec, shared_file) as watch:
            yield watch

    async def refusal(spec, shared_file=shared):
        with pytest.raises(BatonError) as refused:
            async with claim(spec, shared_file):
                pass
        return str(refused.value)

    assert "cannot see /nowhere" in await refusal(spec, Path("/nowhere/.lock"))
    assert "model: the fleet's trainer has" in await refusal(BackendSpec("other"))
    assert "only if its own config trusts it" in await refusal(BackendSpec(llama, trust_remote_code=True))
    foreign_code = BackendSpec(llama, loss=LossConfig(function=f"{shared}:loss"))
    assert "runs only code that lies under its folder" in await refusal(foreign_code)
    async with TrainerClient(address) as trainer:
        await trainer.train_step([GOOD])
        assert "steps that are not saved" in await refusal(spec)
        await trainer.save_checkpoint(tmp_path / "saved")
        await trainer.train_step([GOOD])
        assert "steps that are not saved" in await refusal(spec)
        async with contextlib.aclosing(RemoteBackend(address)) as remote:
            await (await remote.save(tmp_path / "saved in the background", {}))
        async with claim(spec, shared) as watch:
            assert (await trainer.describe())["optimizer_steps"] == 0
            await tasks.race(watch(), trainer.train_step([GOOD]))  # A run stops watching before it saves.
            assert "busy" in await refusal(spec)
