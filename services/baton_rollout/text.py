"""Decodes a response token by token, and finds stop strings in the text.

Feeding an interrupted response's tokens again restores the state exactly, so it can resume even inside a character or a
stop string.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class TextStream:
    """Decodes a response token by token, and finds its stop strings."""

    def __init__(self, tokenizer: Any, stop: Sequence[str], left_out: Collection[int] | None = None) -> None:
        """The decoded text omits the token ids in `left_out`, or all special tokens if `left_out` is None."""
        self._tokenizer = tokenizer.backend_tokenizer
        self._left_out = left_out or ()
        self._skips_special = left_out is None
        self._stream = DecodeStream(skip_special_tokens=self._skips_special)
        self._pending: list[int] = []
        self._stop = stop
        self._overlap = max(map(len, stop), default=1) - 1
        self._tail = ""
        self.stop_string = ""

    def feed(self, token: int) -> tuple[str, int]:
        """Returns the text that this token completes, and how many characters to trim if a stop string matched."""
        if token in self._left_out:
            return "", 0
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        # A few tokenizers change earlier text when they decode a new token, which makes `DecodeStream` raise.
        except Exception:
            self._stream = DecodeStream(skip_special_tokens=self._skips_special)
            text = self.flush()
        if not text:
            return "", 0
        self._pending.clear()
        if not self._stop:
            return text, 0
        window = self._tail + text
        found = [window.find(stop, max(len(self._tail) - len(stop) + 1, 0)) for stop in self._stop]
        self._tail = window[-self._overlap :] if self._overlap else ""
        matches = ((at, stop) for at, stop in zip(found, self._stop, strict=True) if at >= 0)
        first, self.stop_string = min(matches, default=(len(window), ""))
        return text, len(window) - first

    def flush(self) -> str:
        """Returns the text that was held back because the response ended partway through a UTF-8 character."""
        text: str = self._tokenizer.decode(self._pending, skip_special_tokens=self._skips_special)
        self._pending.clear()
        return text


class TokenBytes:
    """Returns a token's bytes. Decoding a lone token would lose a leading space or part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._added = frozenset(tokenizer.added_tokens_decoder)
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)

    def __call__(self, token: int) -> bytes:
        # A model's vocabulary may be padded with ids that have no token.
        name: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._byte_level and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
        return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else name.replace("▁", " ").encode()
