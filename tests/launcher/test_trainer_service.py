"""Bad calls to a real trainer get a clear error, and cost it nothing."""

import math
from pathlib import Path

import pytest
from baton_launcher.claim import claim

from baton import BatonError, Sample, TrainerClient, tasks
from baton_launcher.config import load_config
from tests.support.runs import Launch, write_config

pytestmark = pytest.mark.slow
GOOD = Sample([0, 5], [6, 7], [-5.0, -5.0], [1.0, 1.0])


@pytest.fixture(scope="module")
def address(llama, tmp_path_factory):
    with Launch("up", write_config(tmp_path_factory.mktemp("up"), llama)) as up:
        yield up.addresses()["trainer"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.train_step([]), "there are none"),
        (lambda t: t.train_step([GOOD, Sample([0], [320], [0.0], [0.0])]), "sample 1: token id 320"),
        (lambda t: t.train_step([Sample([0], [-1])]), "sample 0"),
        (lambda t: t.train_step([Sample([0], [5, 6], [0.0], [0.0, 0.0])]), "log_probs has 1 values for 2"),
        (lambda t: t.train_step([GOOD], kl_coefficient=1), "reference_log_probs has 0 values"),
        (lambda t: t.train_step([GOOD], temperature=0), "temperature"),
        (lambda t: t.train_step([GOOD], learning_rate=math.nan), "learning_rate"),
        (lambda t: t.train_step([GOOD], loss={"function": "mine.py:run"}), "is not built in"),
        (lambda t: t.train_step([GOOD], loss={"clip_dual": 0.5}), "loss.clip_dual"),
        (lambda t: t.compute_log_probs([Sample([0], [5], images=[b"x"])]), "takes no images"),
        (lambda t: t.compute_log_probs([GOOD], reference=True), "no reference"),
        (lambda t: t.compute_values([GOOD]), "no critic"),
        (lambda t: t.update_weights(1, interrupt="later"), "interrupt must be"),
        (lambda t: t.save_model("."), "new or empty"),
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


async def test_a_step_that_is_not_finite_is_counted_and_update_weights_can_be_repeated(address):
    async with TrainerClient(address) as trainer:
        before = await trainer.compute_log_probs([GOOD])
        assert (await trainer.train_step([Sample([0], [5], [-5.0], [math.nan])]))["skipped"] == 1
        assert await trainer.compute_log_probs([GOOD]) == before
        first, second = await trainer.update_weights(7), await trainer.update_weights(7)
    assert (first.global_steps, second.global_steps, first.version < second.version) == (7, 7, True)


async def test_a_claim_is_for_one_run_and_discards_nothing_of_a_users(address, llama, tmp_path):
    config = write_config(tmp_path, llama)
    spec = load_config(str(config), []).backend_spec()
    foreign_code = load_config(str(config), [f"loss.function={tmp_path}/reward.py:score"]).backend_spec()
    sample = Sample([0], [5], [-1.0], [1.0])

    async def refusal(spec, shared_file):
        try:
            async with claim(address, spec, shared_file):
                return ""
        except BatonError as error:
            return str(error)

    assert "cannot see /nowhere" in await refusal(spec, Path("/nowhere/.lock"))
    assert "runs only code that lies under its folder" in await refusal(foreign_code, config)
    async with TrainerClient(address) as trainer:
        await trainer.train_step([sample])
        assert "steps that are not saved" in await refusal(spec, config)
        await trainer.save_checkpoint(tmp_path / "saved")
        async with claim(address, spec, config) as watch:
            assert (await trainer.describe())["optimizer_steps"] == 0
            await tasks.race(watch(), trainer.train_step([sample]))  # A run stops watching before it saves.
            assert "busy" in await refusal(spec, config)
