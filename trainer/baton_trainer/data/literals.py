"""Finds the numbers and booleans of a call's arguments in a rendered chat.

Templates spell them in ways of their own, so values are compared and not texts. A short one may be anywhere by chance,
so it counts only just after its key.
"""

import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_LITERAL = re.compile(r"(?<![\d.])-?\d+(?:\.\d+)?(?:e[-+]?\d{1,3})?|true|false", re.IGNORECASE)
_ESCAPES = re.compile(r"\\+[nrt]?")
# A value is looked for in this many characters after its key, and in so many more for each of its own, as JSON.
_MARKUP_CHARACTERS = 64
_CHARACTERS_PER_CHARACTER = 8

_Literal = Decimal | str


class Literals:
    """A rendered chat. Calls mostly come in order, so each search starts where the last one ended."""

    def __init__(self, text: str) -> None:
        self._text = _plain(text)
        self._position = 0

    def has_all(self, value: Any) -> bool:
        """Returns whether each number and boolean in `value`, at any depth, follows its key."""
        if isinstance(value, list):
            return all(self.has_all(item) for item in value)
        if isinstance(value, dict):
            return all(self._follows(key, inner) and self.has_all(inner) for key, inner in value.items())
        return True

    def _follows(self, key: str, value: Any) -> bool:
        wanted = Counter(_literals_in(value))
        if not wanted:
            return True
        spellings = (re.escape(_plain(spelling)) for spelling in (key, json.dumps(key)[1:-1]))
        pattern = re.compile(rf"(?<![A-Za-z])(?:{'|'.join(spellings)})(?![A-Za-z])")
        reach = _MARKUP_CHARACTERS + _CHARACTERS_PER_CHARACTER * len(json.dumps(value, default=str))
        for match in itertools.chain(pattern.finditer(self._text, self._position), pattern.finditer(self._text)):
            found = Counter(map(_parsed, _LITERAL.findall(self._text[match.end() : match.end() + reach])))
            if wanted <= found:
                self._position = match.end()
                return True
        return False


def _literals_in(value: Any) -> Iterator[_Literal]:
    """Yields a value's numbers and booleans, but not those that lie under keys of their own."""
    if isinstance(value, list):
        for item in value:
            yield from _literals_in(item)
    elif isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        yield _parsed(str(value))


def _parsed(text: str) -> _Literal:
    return text.lower() if text.isalpha() else Decimal(text)


def _plain(text: str) -> str:
    return _ESCAPES.sub(" ", unicodedata.normalize("NFKD", text)).replace("▁", " ")
