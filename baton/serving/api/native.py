"""`POST /generate`: Baton's own format."""

from collections.abc import Sequence

import msgspec

from baton.serving.api.base import Answer, Json
from baton.serving.call import Delta


class NativeAnswer(Answer):
    """Each streamed event is a response with only the new tokens. Only the last has a `stop_reason`."""

    def __init__(self, prompt_ids: list[int] | None) -> None:
        # The prompt ids are kept for the response as encoded JSON, which takes a sixth of a list's memory.
        self._prompt_ids = msgspec.Raw(msgspec.json.encode(prompt_ids)) if prompt_ids else None

    def whole(self, deltas: Sequence[Delta]) -> Json:
        return self.events(0, deltas[0])[0]

    def events(self, index: int, delta: Delta) -> list[Json]:
        event: Json = {
            "request_id": delta.call.id,
            "token_ids": delta.token_ids,
            "log_probs": delta.log_probs,
            "text": delta.text,
            "stop_reason": None,
            "spans": delta.spans,
        }
        if delta.is_last:
            call = delta.call
            event["stop_reason"] = call.so_far.stop_reason
            event["global_steps"] = event["max_global_steps"] = call.last_global_steps
            event["min_global_steps"] = call.first_global_steps
            event["prompt_ids"] = self._prompt_ids or call.so_far.prompt_ids[:]
        return [event]
