"""Holds requests to Baton's grammars through vLLM's own structured output, which does not stall the GPU.

vLLM's scheduler asks each grammar for a bitmask while the forward pass runs, and one kernel applies them all. But vLLM
can only start a grammar at its beginning, and knows one end token. So a request is submitted with a placeholder, which
the scheduler swaps for Baton's matcher, already past the tokens of the response's earlier attempts.
"""

import functools
import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import llguidance.torch
import torch
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from baton_rollout.grammars import Grammars

_KEY = "baton_grammar"


def enable_grammars(vllm_config: Any) -> None:
    """Wraps whichever scheduler vLLM has chosen for this model."""
    vllm_config.structured_outputs_config.backend = "guidance"  # Its bitmasks are as wide as Baton's.
    vllm_config.structured_outputs_config.enable_in_reasoning = True  # Baton's grammars cover the reasoning too.
    scheduling = vllm_config.scheduler_config
    scheduling.scheduler_cls = functools.partial(_scheduler_with_grammars, scheduling.get_scheduler_cls())


def add_grammar(options: dict[str, Any], grammar: str, earlier: int, end_ids: Collection[int]) -> None:
    """Adds to the arguments of a `SamplingParams`. The prompt ends with `earlier` tokens of the response."""
    options["structured_outputs"] = StructuredOutputsParams(json_object=True)
    extra_args = options.setdefault("extra_args", {})
    extra_args[_KEY] = {"grammar": grammar, "earlier": earlier, "end_ids": sorted(end_ids)}


class _Matcher(StructuredOutputGrammar):  # type: ignore[misc]
    """One attempt's place in its grammar. If the grammar cannot go on, only an end token is allowed."""

    def __init__(self, matcher: llguidance.LLMatcher, earlier_ids: list[int]) -> None:
        self._matcher = matcher
        self._earlier_ids = earlier_ids
        self.reset()

    def reset(self) -> None:
        self._matcher.reset()
        self._matcher.consume_tokens(self._earlier_ids)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        llguidance.torch.fill_next_token_bitmask(self._matcher, bitmask, batch_index)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Never refuses. The replica checks each token itself, and can tell the caller what went wrong."""
        self._matcher.consume_tokens(tokens)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)

    def is_terminated(self) -> bool:
        return False  # vLLM would stop masking. The request ends at its end token anyway.


class _MatcherMaker:
    """Compiles grammars in the engine core, in a thread, so that the scheduler goes on meanwhile."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._grammars: Grammars | None = None
        self._thread = ThreadPoolExecutor(1, "baton-grammars")

    def replace_placeholder(self, request: Any) -> None:
        wanted = (request.sampling_params.extra_args or {}).get(_KEY)
        if wanted is None:
            return
        prompt_ids = request.prompt_token_ids
        earlier_ids = list(prompt_ids[len(prompt_ids) - wanted["earlier"] :])
        matcher = self._thread.submit(self._make, wanted["grammar"], earlier_ids, wanted["end_ids"])
        request.structured_output_request.grammar = matcher

    def _make(self, grammar: str, earlier_ids: list[int], end_ids: list[int]) -> _Matcher:
        if self._grammars is None:
            self._grammars = Grammars(self._tokenizer, self._vocab_size, end_ids)
        return _Matcher(self._grammars.matcher(grammar), earlier_ids)


def _scheduler_with_grammars(scheduler_class: Any, **arguments: Any) -> Any:
    """Runs in the engine core, in place of the scheduler's constructor."""
    tokenizer = getattr(arguments["structured_output_manager"], "tokenizer", None)
    maker = _MatcherMaker(tokenizer, arguments["vllm_config"].model_config.get_vocab_size())

    class GrammarScheduler(scheduler_class):  # type: ignore[misc]
        """vLLM's scheduler, which gives each structured request its matcher before queueing it."""

        def add_request(self, request: Any) -> None:
            maker.replace_placeholder(request)
            super().add_request(request)

    return GrammarScheduler(**arguments)


def _is_about_something_else(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may turn asynchronous scheduling off, which this one does not."""
    return _scheduler_with_grammars.__name__ not in record.getMessage()


logging.getLogger("vllm.config.scheduler").addFilter(_is_about_something_else)
