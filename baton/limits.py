"""How much a request may hold, and how many may wait. Each lies well above what real callers bring."""

import functools
from dataclasses import dataclass

from baton.errors import BatonError, Code
from baton.overridable import with_environment

CHOICES = 128
CHARACTERS_PER_TOKEN = 32  # Text longer than this times the context is refused without being tokenized.
HEAD_BYTES = 64 << 10  # An HTTP request's line and headers.
IMAGES = 64
IMAGE_PIXELS = 50_000_000
JSON_DEPTH = 64
JSON_PARTS = 1 << 20  # The lists, objects and strings of a request.
JSON_VALUES = 1 << 18  # The values of one free-form object, such as a tool, and the objects of a request.
LOGIT_BIASES = 1000  # vLLM's CUDA sampler takes 1,024, and Baton needs a few of them itself.
MESSAGES = 16_384
NAME_CHARACTERS = 1024  # An id or a stop string.
STOP_STRINGS = 64
TOKENS = 1 << 22  # In any list of ids. A replica then holds a request to its model's context.
TOOLS = 1024
TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Limits:
    """Those that depend on the machine. `BATON_MAX_<NAME>` in the environment overrides one."""

    body_megabytes: float = 64
    queued_requests: float = 65_536
    queued_megabytes: float = 2048
    batch_megabytes: float = 16_384  # The samples of one call to the trainer.

    @property
    def body_bytes(self) -> int:
        return int(self.body_megabytes * 2**20)

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            message = f"the request is over the limit of {self.body_megabytes:g} MB (BATON_MAX_BODY_MEGABYTES)"
            raise BatonError(message, Code.TOO_LARGE)


def check_width(body: bytes, is_chat: bool) -> None:
    """Parsing millions of tiny values would hold up every other request, so their marks are counted first.

    Those inside strings count too, but a text with so many of them is past any real context.
    """
    if len(body) <= JSON_VALUES:
        return
    objects = body.count(b"{")
    counts = {
        "objects": (objects, JSON_VALUES),
        "lists, objects and strings": (objects + body.count(b"[") + body.count(b'"') // 2, JSON_PARTS),
        # Only token ids, which a chat does not have, come in millions.
        "values": (body.count(b","), JSON_PARTS + TOKENS * (not is_chat)),
    }
    for kind, (count, limit) in counts.items():
        if count > limit:
            raise BatonError(f"the request has over {limit} {kind}", Code.TOO_LARGE)


@functools.cache
def limits() -> Limits:
    return with_environment(Limits(), "BATON_MAX_{}", "a number")
