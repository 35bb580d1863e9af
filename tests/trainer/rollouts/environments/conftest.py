import contextlib
import json

import pytest

from baton import WeightPublisher
from baton_launcher.config.run_config import load_config
from baton_trainer.rollouts.inputs import Inputs
from tests.support import models
from tests.support.runs import write_config
from tests.support.services import Fleet


@pytest.fixture(scope="package")
def up(tool_user, tmp_path_factory):
    """A running fleet. `publish` adds to `models`."""
    with (
        Fleet(tmp_path_factory.mktemp("up"), tool_user).with_replicas(1) as up,
        WeightPublisher(up.address, "grpc") as publisher,
    ):

        def publish(model):
            up.models[version := publisher.update_weights(model).version] = model
            return version

        up.base, up.models, up.publish = models.load(tool_user), {}, publish
        yield up


@pytest.fixture
def environment(up, tool_user, tmp_path):
    """Opens an environment on the fleet. It yields a function that plays a task's samples as one group."""

    @contextlib.asynccontextmanager
    async def opened(settings, code="", reward="def score(case): return len(case['response'])", **changes):
        (tmp_path / "mine.py").write_text(code)
        path = write_config(
            tmp_path, tool_user, reward=reward, environment=settings, **{"sampling": {"max_tokens": 64}} | changes
        )
        (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "hello", "answer": "xyyxxyxy"}))
        config = load_config(str(path), [])
        source = config.backend_spec().source_of("policy")
        async with Inputs.opened(config, source, None, training=True) as inputs, up.client() as client:
            [runner] = inputs.environments(config, client, {}).values()

            async def play(samples=1, temperature=1.0):
                base = {"max_tokens": config.sampling.max_tokens, "temperature": temperature}
                return await runner.validation_group(
                    inputs.train[""][0], [base | {"seed": seed} for seed in range(samples)], 0
                )

            play.training = lambda: runner.training_group(config, inputs.train[""][0], 0, 0)
            yield play

    return opened
