from baton.v1.common_pb2 import Routes
from baton.v1.rollout_pb2 import Attempt, GenerateRequest, Progress
from baton_rollout.frontend import ROUTE_BYTES_PER_FRAME, take_frame
from baton_rollout.jobs import Jobs


def test_a_replica_that_does_not_serve_hands_a_request_back_unread():
    jobs, news = Jobs(model=None, refusal=lambda _: "replica r0 is draining"), []
    jobs.start(Attempt(id=7, request=GenerateRequest(prompt="long " * 100_000)), news.append)
    assert news == [Progress(attempt=7, end=Progress.HANDED_BACK, error="replica r0 is draining")]
    assert (len(jobs), jobs.loads) == (0, {})


def test_large_routes_go_in_several_frames_and_in_order():
    half = Routes(experts=bytes(ROUTE_BYTES_PER_FRAME // 2))
    outbox = [Progress(attempt=number, routes=half if number % 2 else None) for number in range(7)]
    frames = [[progress.attempt for progress in take_frame(outbox)] for _ in range(3)]
    assert frames == [[0, 1, 2, 3], [4, 5, 6], []]
