"""Gives replicas that wake their share of the requests.

Responses are long, so routing new requests alone would leave a woken replica idle for much of a step. Each balancer
evens out its own requests only, so several need not agree.
"""

from collections.abc import Collection, Iterator

from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher
from baton.serving.load import SPARE_REQUESTS, load_of
from baton_balancer.link import Link


def is_kept_for_waking(links: Collection[Link], open_calls: int) -> bool:
    """Returns whether the serving replicas have their share of the calls, so that the rest wait for those that wake.

    Otherwise the first replica to wake would take them all.
    """
    waking = sum(link.waking for link in links)
    if not waking:
        return False
    serving = sum(link.serving for link in links)
    running = sum(link.own_requests for link in links)
    return running * (serving + waking) >= open_calls * serving


def moves_to(woken: Link, links: Collection[Link], dispatcher: Dispatcher) -> Iterator[Call]:
    """Yields running calls until `woken` has about the load of the others. Move each before taking the next.

    A move costs a prefill. So nothing moves unless the replica has under half of the highest load, nor from a batch so
    small that its size does not slow it.
    """
    movable = {link: dispatcher.movable_calls(link) for link in links if link is not woken}
    if 2 * woken.own_tokens >= max((link.own_tokens for link in movable), default=0):
        return
    while woken.room > 0:
        givers = [link for link, calls in movable.items() if calls and link.requests > SPARE_REQUESTS]
        if not givers:
            return
        busiest = max(givers, key=lambda link: link.own_tokens)
        call = movable[busiest].pop()
        load = load_of(call.request) + len(call.token_ids)
        if busiest.own_tokens - woken.own_tokens >= 2 * load and call.min_version <= woken.version:
            yield call
