"""Agents on other APIs than chat completions, and an OpenEnv server."""

import asyncio

import pytest
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from baton.runtime import addresses
from baton_trainer.algorithms.method import TokenTable
from tests.support import models
from tests.support.waiting import until
from tests.trainer.rollouts.environments.test_environments import assert_parity

pytestmark = pytest.mark.slow

AGENTS = """
from typing import Literal

def by_responses(prompt):
    import agents
    from agents.tracing import get_trace_provider
    assert type(get_trace_provider().create_trace("any")).__name__ == "NoOpTrace"
    return agents.Runner.run_sync(agents.Agent("a"), prompt).final_output

def by_messages(prompt):
    import anthropic
    messages = [{"role": "user", "content": prompt}]
    with anthropic.Anthropic().messages.stream(model="m", max_tokens=9, messages=messages) as stream:
        return "".join(stream.text_stream)

def typed(prompt, first=False):
    import openai, pydantic
    class Verdict(pydantic.BaseModel):
        side: Literal["a", "b"]
    responses = openai.OpenAI().responses
    if first:
        responses.create(model="m", input=prompt, max_output_tokens=5)
    return responses.parse(model="m", input="Which?", text_format=Verdict).output_parsed.side

def with_logprobs(prompt):
    import openai
    return openai.OpenAI().completions.create(model="m", prompt=prompt, logprobs=0).choices[0].logprobs.token_logprobs

def free_then_typed(prompt):
    return typed(prompt, first=True)
"""


def agent(name):
    return {"function": "agent", "arguments": {"function": f"mine.py:{name}"}}


@pytest.fixture(autouse=True)
def published(up):
    up.publish(up.base)


@pytest.mark.parametrize("name", ["by_responses", "by_messages"])
async def test_an_agent_is_recorded_through_any_api(up, environment, name):
    prompt = models.tiny_tokenizer().encode("<s>user: hello</s>\nassistant: ", add_special_tokens=False)
    up.publish(models.taught(up.base, {tuple(prompt): "Hi!"}))
    async with environment(agent(name), AGENTS) as play:
        [trajectory] = (await play(temperature=0)).trajectories
    assert trajectory.text == "Hi!", trajectory.score.failure
    assert_parity(trajectory.segments[0], up.models)


async def test_an_agent_that_asks_for_logprobs_gets_those_of_the_sampled_tokens(environment):
    async with environment(agent("with_logprobs"), AGENTS) as play:
        [trajectory] = (await play()).trajectories
    assert trajectory.text == str(trajectory.segments[0].log_probs), trajectory.score.failure


async def test_constrained_tokens_are_left_out_of_training(environment):
    batch = {"prompts": 1, "group_size": 1}
    async with environment(agent("free_then_typed"), AGENTS, batch=batch) as play:
        [trajectory] = (await play.training()).trajectories
    assert trajectory.text in ("a", "b"), trajectory.score.failure
    free, typed = (len(segment.response_ids) for segment in trajectory.segments)
    assert TokenTable([trajectory]).batch.columns["loss_mask"].tolist() == [True] * free + [False] * typed
    async with environment(agent("typed"), AGENTS, batch=batch) as play:
        [trajectory] = (await play.training()).trajectories
    assert "nothing to train on" in trajectory.score.failure


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class Counting(Environment):
    """Three turns, each of which pays the length of the message."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, answer=None):
        self.turns = 0
        return Hint(text=f"seed {seed}, {answer}")

    def step(self, action, timeout_s=None):
        self.turns += 1
        return Hint(text=f"turn {self.turns}", reward=len(action.message), done=self.turns == 3)

    @property
    def state(self):
        return State()


async def test_an_openenv_episode_is_one_trajectory_with_the_sum_of_its_rewards(up, environment, tool_user):
    app = create_fastapi_app(Counting, Guess, Hint, max_concurrent_envs=4)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with addresses.listen(addresses.ANY_LOOPBACK_PORT) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        arguments = {"url": url, "observation_field": "text", "reset_columns": ["answer"]}
        try:
            async with environment({"function": "openenv", "arguments": arguments}, sampling={"max_tokens": 4}) as play:
                trajectories = (await play(2)).trajectories
        finally:
            server.should_exit = True
            await serving
    decode = models.tiny_tokenizer().decode
    for trajectory in trajectories:
        assert trajectory.replies == 3, trajectory.score.failure
        [segment] = trajectory.segments
        moves = [
            decode(segment.response_ids[span.start : span.end], skip_special_tokens=True) for span in segment.spans
        ]
        assert trajectory.reward == sum(len(move.strip()) for move in moves)
        assert "hello\n\nseed 0, xyyxxyxy" in decode(segment.prompt_ids)
        assert "user: turn 2" in decode(segment.response_ids)
        assert_parity(segment, up.models)
