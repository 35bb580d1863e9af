import contextlib
import json

import pytest

from baton import RolloutClient, WeightPublisher
from baton.tool_calls import PARSERS
from baton_launcher.config import load_config
from baton_trainer.rollouts.environments.backstage import Backstage
from baton_trainer.rollouts.environments.runner import Environment
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.rewards.pool import RewardPool
from tests.support import models
from tests.support.runs import Launch, write_config


@pytest.fixture(scope="package")
def up(tool_user, tmp_path_factory):
    """A running fleet with a trainer. `publish` adds to `models`."""
    with Launch("up", write_config(tmp_path_factory.mktemp("up"), tool_user)) as up:
        up.found, up.base, up.models = up.addresses(), models.load(tool_user), {}
        with WeightPublisher(up.found["coordinator"], "grpc") as publisher:

            def publish(model):
                up.models[version := publisher.update_weights(model).version] = model
                return version

            up.publish = publish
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
        inputs = Inputs.read(config, None, training=True)
        async with RolloutClient(up.found["balancer_grpc"]) as rollouts, RewardPool.running(config.reward) as rewards:
            backstage = Backstage(rollouts, rewards, {}, inputs.promptings[""], PARSERS["hermes"])
            runner = Environment("", config.environment, inputs.plays[""], backstage)

            async def play(samples=1, temperature=1.0):
                base = {"max_tokens": config.sampling.max_tokens, "temperature": temperature}
                return await runner.validation_group(
                    inputs.train[""][0], [base | {"seed": seed} for seed in range(samples)], 0
                )

            play.training = lambda: runner.training_group(config, inputs.train[""][0], 0, 0)
            yield play

    return opened
