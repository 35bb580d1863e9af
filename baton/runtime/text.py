"""Reads a user's text file."""

import json
from pathlib import Path


def read_text(path: Path) -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
