import pytest

from baton import BatonError, RolloutClient
from baton.errors import Code
from baton.runtime.limits import Timeouts
from baton_launcher.deploy import readiness


@pytest.fixture
def wait(monkeypatch):
    """Waits for two replicas behind a balancer that gives these answers in turn, and then keeps to the last."""
    monkeypatch.setattr(readiness, "_POLL_SECONDS", 0)

    async def wait(answers, last_words=None):
        async def status(_):
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            if isinstance(answer, BatonError):
                raise answer
            return {"replicas": [{"id": f"r{index}", "state": state} for index, state in enumerate(answer)]}

        async def failure():
            return last_words if len(answers) == 1 else None

        monkeypatch.setattr(RolloutClient, "status", status)
        await readiness.until_serving("127.0.0.1:1", 2, failure)
        return answers

    return wait


async def test_the_wait_ends_when_all_replicas_serve(wait):
    assert await wait([[], ["serving", "starting"], ["serving", "serving"], ["unread"]]) == [["unread"]]


async def test_a_dead_services_last_words_win_over_its_silence(wait):
    with pytest.raises(BatonError, match="out of memory"):
        await wait([BatonError("no answer", Code.UNREACHABLE), []], "r0: out of memory")


async def test_a_replica_that_never_serves_is_named(wait, monkeypatch):
    monkeypatch.setattr(readiness, "timeouts", lambda: Timeouts(startup=0.01))
    with pytest.raises(BatonError, match=r"within 0\.02 s: r0 is serving, r1 is starting"):
        await wait([["serving", "starting"]])
