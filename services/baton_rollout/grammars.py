"""Structured output: a request's schema and tools as a grammar, and llguidance's matchers for it."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xxhash

from baton.model.chat_format import ChatFormat
from baton.request import StructuredOutputs
from baton_rollout.schema_trial import SchemaTrials
from baton_rollout.schemas import json_grammar

if TYPE_CHECKING:
    import llguidance

_GAP = r"/[ \n]{1,4}/?"
_ANY_TEXT = r"/(.|\n)*/"


class Grammars:
    """Writes grammars, and makes their matchers, for one model's vocabulary."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = sorted(end_ids)
        self._trials = SchemaTrials()

    @functools.cached_property
    def _vocabulary(self) -> "llguidance.LLTokenizer":
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self._tokenizer, max(self._vocab_size, len(self._tokenizer)), self._end_ids)

    def matcher(self, grammar: str) -> "llguidance.LLMatcher":
        import llguidance

        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0][:500]}")
        return matcher

    def write(self, structure: StructuredOutputs, chat_format: ChatFormat, is_reasoning_open: bool) -> str:
        """Returns a Lark grammar. `is_reasoning_open` means that the prompt ends with a marker such as `<think>`."""
        parser = chat_format.parser
        calls = [_call_schema(tool["function"]) for tool in structure.tools]
        schemas = {"answer": [] if structure.json_schema is None else [structure.json_schema], "call": calls}
        # If a format has no tag like `<tool_call>`, calls and JSON answers both begin with a brace, so llguidance needs
        # them in one rule.
        if not parser.opening:
            schemas = {"answer": schemas["answer"] + calls}
        rules = [self._json_rule(name, choices) for name, choices in schemas.items() if choices]
        answers = ["answer"] if schemas["answer"] else []
        if schemas.get("call"):
            closing = f"{_GAP} {self._marker(parser.closing)}" if parser.closing else ""
            answers.append(f"{self._marker(parser.opening)} {_GAP} call {closing}")
        preamble = ""
        markers = chat_format.reasoning
        if structure.reasoning and markers:
            closing = self._marker(markers.closing)
            # llguidance writes a special token as `<[id]>`. If the closing tag is plain text instead, the rule must be
            # `lazy` to stop at it.
            rule = "thought" if "<[" in closing else "thought[lazy]"
            rules.append(f"{rule}: {_ANY_TEXT} {closing}")
            reasoning = f"thought {_GAP}" if is_reasoning_open else f"({self._marker(markers.opening)} thought {_GAP})?"
            preamble = f"{reasoning} {self._marker(markers.before_answer)}"
        return "\n".join([f"start: {preamble} ({' | '.join(answers)})", *rules])

    def _json_rule(self, name: str, choices: Sequence[Mapping[str, Any]]) -> str:
        schema = choices[0] if len(choices) == 1 else {"anyOf": [_self_contained(choice) for choice in choices]}
        schema_text = json.dumps(schema)
        self._trials.check(schema_text)
        return f"{name}: {json_grammar(schema_text)}"

    def _marker(self, text: str) -> str:
        """Returns `text` in Lark grammar syntax: special tokens by their ids, and anything else as a quoted string."""
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        if not any(map(self._vocabulary.is_special_token, token_ids)):
            return json.dumps(text) if text else ""
        return " ".join(
            f"<[{token}]>" if self._vocabulary.is_special_token(token) else json.dumps(self._tokenizer.decode([token]))
            for token in token_ids
        )


def _call_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = _self_contained({"type": "object"} | (function.get("parameters") or {}))
    properties = {"name": {"const": function["name"]}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _self_contained(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Adds an `$id`, so that the schema's references still resolve when it is nested in another schema."""
    return {"$id": f"json-schema:///{xxhash.xxh3_64_hexdigest(json.dumps(schema).encode())}", **schema}
