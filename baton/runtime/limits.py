"""Size limits and timeouts. Each is well above what real callers need."""

import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from baton.errors import BatonError, Code

Table = TypeVar("Table")


def with_environment(defaults: Table, pattern: str, meaning: str) -> Table:
    """Overrides each field from the environment variable `pattern.format(FIELD_NAME)`, if that is set."""
    table: Any = defaults
    for field in dataclasses.fields(table):
        variable = pattern.format(field.name.upper())
        text = os.environ.get(variable)
        if text:
            try:
                number = float(text)
            except ValueError:
                number = math.nan
            if not 0 < number < 1e6:
                raise ValueError(f"{variable} must be {meaning} between 0 and 1e6, not {text!r}")
            table = dataclasses.replace(table, **{field.name: number})
    return table  # type: ignore[no-any-return]


CHOICES = 128
# A prompt of more characters than this times the context length is refused before it is tokenized.
CHARACTERS_PER_TOKEN = 32
HEAD_BYTES = 64 << 10  # The longest HTTP request line or header.
HEADERS = 100
IMAGES = 64
IMAGE_PIXELS = 50_000_000
JSON_DEPTH = 64
JSON_PARTS = 1 << 20  # The most lists, objects and strings in one request.
# The most JSON objects in a request, and the most values in one free-form field such as a tool's schema.
JSON_VALUES = 1 << 18
LOGIT_BIASES = 1000  # vLLM's CUDA sampler allows 1,024 logit biases per request, and Baton adds a few itself.
MESSAGES = 16_384
NAME_CHARACTERS = 1024  # The longest id or stop string.
STOP_STRINGS = 64
TOKENS = 1 << 22  # The longest list of token ids. A replica also checks its model's context length.
TOOLS = 1024
TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Limits:
    """Limits that depend on the machine. `BATON_MAX_<NAME>` in the environment overrides each."""

    body_megabytes: float = 64
    queued_requests: float = 65_536
    queued_megabytes: float = 2048
    batch_megabytes: float = 16_384  # The largest batch that one call may send to the trainer.

    @property
    def body_bytes(self) -> int:
        return int(self.body_megabytes * 2**20)

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            message = f"the request is over the limit of {self.body_megabytes:g} MB (BATON_MAX_BODY_MEGABYTES)"
            raise BatonError(message, Code.TOO_LARGE)


def check_json_size(body: bytes, is_chat: bool = False) -> None:
    """Counts JSON punctuation before parsing, since parsing millions of tiny values would block other requests.

    Punctuation inside strings counts too, but a text with that much of it exceeds any real context.
    """
    if len(body) <= JSON_VALUES:
        return
    is_chat = is_chat or b'"messages"' in body or b'"input"' in body
    objects = body.count(b"{")
    counts = {
        "objects": (objects, JSON_VALUES),
        "lists, objects and strings": (objects + body.count(b"[") + body.count(b'"') // 2, JSON_PARTS),
        # Only a list of token ids needs millions of values, and a chat request has no such list.
        "values": (body.count(b","), JSON_PARTS if is_chat else JSON_PARTS + TOKENS),
    }
    for kind, (count, limit) in counts.items():
        if count > limit:
            raise BatonError(f"the request has over {limit} {kind}", Code.TOO_LARGE)


@functools.cache
def limits() -> Limits:
    return with_environment(Limits(), "BATON_MAX_{}", "a number")


LEAVE_SECONDS = 1  # The longest wait to tell the coordinator that this service is stopping.


@dataclass(frozen=True)
class Timeouts:
    """Every deadline, in seconds. `BATON_<NAME>_SECONDS` sets one."""

    heartbeat: float = 10  # A peer that is silent this long counts as lost.
    settle: float = 2  # After starting, the coordinator collects heartbeats this long before it answers RPCs.
    control: float = 15  # The deadline of an RPC that does no heavy work.
    replica_wait: float = 30  # The longest that a request or a weight update waits for a usable replica.
    queue: float = 3600  # The longest that a request waits while every replica is full.
    reconnect: float = 60  # How long a client retries an unreachable server.
    rendezvous: float = 60  # The longest wait for weight-transfer processes to form their process group.
    transfer: float = 30  # The longest wait for one bucket of weights, or for the next part of an HTTP body.
    update_idle: float = 120  # A weight update expires after this long without progress.
    drain: float = 60  # With `interrupt="drain"`, a weight update waits this long for requests, then aborts them.
    load: float = 600  # The longest that a replica may take to verify new weights, or to load them.
    score: float = 60  # The longest that a replica may take to score the tokens that a run compares.
    sleep: float = 120  # Replicas wake this long after the process that put them to sleep dies.
    stall: float = 120  # The longest that a busy engine may make no token, or a caller may leave a stream unread.
    placement: float = 120  # The longest wait for Ray to reserve a resource pool.
    startup: float = 1800  # The longest wait for a model to download and load.
    trainer: float = 3600

    @property
    def heartbeat_interval(self) -> float:
        return min(self.heartbeat / 10, 0.5)

    @property
    def missed_heartbeats(self) -> int:
        """Heartbeats are counted, not seconds, so that a process which was paused does not think its peers died."""
        return math.ceil(self.heartbeat / self.heartbeat_interval)


@functools.cache
def timeouts() -> Timeouts:
    return with_environment(Timeouts(), "BATON_{}_SECONDS", "a number of seconds")
