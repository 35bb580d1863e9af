"""Estimates a request's load in tokens, without a tokenizer, in the same way on balancers and replicas."""

from baton.v1 import rollout_pb2

# A replica accepts this many requests beyond its maximum batch size, so that a prompt's samples fit on one replica.
SPARE_REQUESTS = 8

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 256
# Load estimates count at most this many response tokens, since `max_tokens` is often the whole context.
EXPECTED_TOKENS = 256


def load_of(request: rollout_pb2.GenerateRequest) -> int:
    """Returns a request's estimated tokens: its prompt, plus the expected length of its response."""
    prompt = len(request.prompt_ids) or _characters(request) // _CHARACTERS_PER_TOKEN
    expected = min(request.sampling_params.max_tokens or EXPECTED_TOKENS, EXPECTED_TOKENS)
    return prompt + len(request.images) * _TOKENS_PER_IMAGE + len(request.generated_ids) + expected


def _characters(request: rollout_pb2.GenerateRequest) -> int:
    return len(request.prompt) + len(request.tools_json) + sum(len(message.content) for message in request.messages)


class Load:
    """Sums the estimated token counts of the requests that one balancer is running on one replica."""

    def __init__(self) -> None:
        self.tokens = 0
        self._weights: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._weights)

    def start(self, attempt: rollout_pb2.Attempt) -> None:
        self.end(attempt.id)
        self._weights[attempt.id] = weight = load_of(attempt.request)
        self.tokens += weight

    def grow(self, attempt_id: int, tokens: int) -> None:
        if attempt_id in self._weights:
            self._weights[attempt_id] += tokens
            self.tokens += tokens

    def end(self, attempt_id: int) -> None:
        self.tokens -= self._weights.pop(attempt_id, 0)
