from baton.v1.rollout_pb2 import Attempt, GenerateRequest, Progress
from baton_rollout.jobs import Jobs


def test_a_replica_that_does_not_serve_hands_a_request_back_unread():
    jobs, news = Jobs(model=None, refusal=lambda _: "replica r0 is draining"), []
    jobs.start(Attempt(id=7, request=GenerateRequest(prompt="long " * 100_000)), news.append)
    assert news == [Progress(attempt=7, end=Progress.HANDED_BACK, error="replica r0 is draining")]
    assert (len(jobs), jobs.loads) == (0, {})
