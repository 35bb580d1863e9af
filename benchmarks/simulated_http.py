"""The same simulated backend behind HTTP, for a peer's router: `python -m ... PORT PACE`.

It is a bare asyncio protocol that writes prepared bytes, so that it costs the peer as little as it can.
"""

import asyncio
import json
import re
import sys

import uvloop

from benchmarks.simulated_replicas import tokens

PROMPT_TOKENS = RESPONSE_TOKENS = 256


def answer(count, is_last):
    """The fields that Baton sends, so that the client reads as much from both."""
    made = tokens(count)
    span = {"start": 0, "end": count, "version": 0, "global_steps": None, "replica": "r0", "stale_kv": False}
    fields = {"request_id": "0" * 32, "token_ids": made.token_ids[:], "log_probs": made.log_probs[:]}
    fields |= {"text": made.text, "stop_reason": None, "spans": [span]}
    if is_last:
        fields |= dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"])
        fields |= {"stop_reason": "length", "prompt_ids": [*range(10_000, 10_000 + PROMPT_TOKENS)]}
    return json.dumps(fields, separators=(",", ":")).encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
WHOLE %= (len(answer(RESPONSE_TOKENS, True)), answer(RESPONSE_TOKENS, True))
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
EVENT = chunk(b"data: %s\n\n" % answer(1, False))
LAST = chunk(b"data: %s\n\ndata: [DONE]\n\n" % answer(1, True)) + chunk(b"")
streams = {}  # The tokens that each still gets.


class Backend(asyncio.Protocol):
    """One connection to the simulated HTTP server that stands behind the peer router."""

    def connection_made(self, transport):
        self.transport = transport
        self.unread = b""

    def connection_lost(self, _):
        streams.pop(self.transport, None)

    def data_received(self, data):
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if ended and len(body) >= (int(length[1]) if length else 0):
            self.unread = b""
            if b'"stream":true' in body:
                streams[self.transport] = int(re.search(rb'"max_tokens":(\d+)', body)[1])
            self.transport.write(STREAM if self.transport in streams else WHOLE)


async def main(port, pace):
    await asyncio.get_running_loop().create_server(Backend, "127.0.0.1", int(port), backlog=4096)
    while True:
        await asyncio.sleep(float(pace) or 1)
        for transport in list(streams):
            streams[transport] -= 1
            transport.write(EVENT if streams[transport] else LAST)
            if not streams[transport]:
                del streams[transport]


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
