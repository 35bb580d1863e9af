"""Real OpenEnv servers whose actions are numbers, several fields or tool calls, on a scripted policy."""

import asyncio
import contextlib

import pytest
import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field

from baton.runtime import addresses
from tests.support.scripted import call, in_turns
from tests.support.waiting import until


class Pick(Action):
    number: int = Field(le=9)


class Place(Action):
    row: int
    number: int


class Costly(Environment):
    """Two moves, each of which costs its number. The number 7 is illegal."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None):
        self.moves = 0
        return Observation()

    def step(self, action, timeout_s=None):
        if action.number == 7:
            raise ValueError("that is illegal")
        self.moves += 1
        return Observation(reward=-action.number, done=self.moves == 2)


class Adding(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("adding")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None):
        raise NotImplementedError

    async def step_async(self, action, timeout_s=None):
        observation = await super().step_async(action, timeout_s)
        observation.reward = float(isinstance(action, CallToolAction) and not observation.error)
        return observation


@contextlib.asynccontextmanager
async def serving(*classes):
    server = uvicorn.Server(uvicorn.Config(create_fastapi_app(*classes, max_concurrent_envs=4), log_config=None))
    with addresses.listen(addresses.ANY_LOOPBACK_PORT) as listener:
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield {"function": "openenv", "arguments": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}}
        finally:
            server.should_exit = True
            await task


@pytest.mark.parametrize(
    ("action", "good", "bad"),
    [
        (Pick, " 2\n", "two"),
        (Pick, "2", "10"),
        (Pick, "2", "7"),
        (Place, call("act", row=1, number=2), call("act", number=2)),
        (Place, call("act", row=1, number=2), "I pass."),
    ],
)
async def test_a_malformed_move_is_trained_and_never_beats_a_game_that_was_played(episodes, action, good, bad):
    first_moves = iter([good, bad])

    def script(prompt):
        return good if prompt.count("<|im_start|>assistant") > 1 else next(first_moves)

    async with serving(Costly, action, Observation) as server, episodes(script, server, samples=2) as fleet:
        trajectories = await fleet.play()
    assert sorted((each.replies, each.reward) for each in trajectories) == [(1, -4), (2, -4)]
    fleet.assert_trained_as_sampled(trajectories)


async def test_a_servers_tools_are_offered_and_called(episodes):
    script = in_turns(call("add", a=20, b=22), "It is 42.")
    async with serving(Adding, CallToolAction, CallToolObservation) as server, episodes(script, server) as fleet:
        [trajectory] = await fleet.play()
    assert trajectory.rewards == {"overall": 1, "malformed": 0}, trajectory.score.failure
    assert '"description": "Adds."' in fleet.tokenizer.decode(fleet.sampled[0][0])
    assert "42" in trajectory.messages[1]["content"]
