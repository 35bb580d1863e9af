"""The commands of a launch script, with its variables filled in. The script is read, and never run.

Where a value would depend on running something, the text `UNKNOWN` stands in it, followed by the cause.
"""

import ast
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

UNKNOWN = "\N{REPLACEMENT CHARACTER}"

_MAX_CHARACTERS = 1 << 20
_NESTING = {"if": 1, "case": 1, "for": 1, "while": 1, "until": 1, "fi": -1, "esac": -1, "done": -1}
_PREFIXES = {"then", "else", "elif", "do", "{", "export", "local", "readonly", "declare"}
_SPACE = r"(?:[ \t]|\\\n|#[^\n]*)*"
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


class Script:
    def __init__(self, text: str) -> None:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"it is over {_MAX_CHARACTERS} characters long")
        # Bash array items that are ignored because the script adds them inside a condition or loop.
        self.left_out: list[str] = []
        self._text, self._at = text, 0
        self._variables: dict[str, list[str]] = {"@": [], "*": []}
        self._depth = 0  # How many conditions and loops enclose the current command.

    def commands(self) -> Iterator[list[str]]:
        while self._at < len(self._text):
            words = self._words(until="\n;|&)")
            self._at += 1
            while words and words[0] in _NESTING.keys() | _PREFIXES:
                self._depth += _NESTING.get(words[0], 0)
                del words[0]
            if all(matches := [_ASSIGNMENT.fullmatch(word) for word in words]):
                for name, plus, value in (match.groups() for match in matches if match):
                    value = "".join(self._value(name)) + value if plus else value
                    self._variables[name] = [f"{UNKNOWN}${name}, which a condition sets" if self._depth else value]
            else:
                yield words

    def _words(self, until: str) -> list[str]:
        words: list[str] = []
        while self._skip(_SPACE) and self._peek() not in until:
            if self._peek() == "\n":
                self._at += 1
            elif array := self._skip(r"(\w+)(\+?)=\("):
                self._assign_array(*array.groups())
            elif whole := self._skip(r"\"?\$(?:\{(\w+)\[[@*]\]\}|\{?[@*]\}?)\"?"):
                words += self._value(whole[1] or "@")
            elif self._skip(r"\d?[<>]+&?[ \t]*"):
                # The file name after a redirection such as `>` is read and dropped, since it is not an argument.
                self._word(" \t\n;|&)")
            else:
                words += self._word(" \t\n" + until)
        return words

    def _assign_array(self, name: str, plus: str) -> None:
        items = self._words(until=")")
        self._at += 1
        old = self._variables.setdefault(name, [])
        if self._depth:
            self.left_out += items
        else:
            self._variables[name] = old + items if plus else items

    def _word(self, until: str) -> list[str]:
        """Reads one shell word. An unquoted variable that holds spaces turns it into several."""
        words, is_quoted = [""], False
        while (character := self._peek()) and (is_quoted or character not in until):
            if character in "$`":
                value = self._expansion()
                # The shell splits a variable at its white space, but not in quotes or in an assignment.
                stays_whole = is_quoted or value.startswith(UNKNOWN) or "=" in words[0]
                first, *others = [value] if stays_whole else re.split(r"\s+", value)
                words[-1:] = [words[-1] + first, *others]
            elif character == '"':
                self._at, is_quoted = self._at + 1, not is_quoted
            elif literal := not is_quoted and self._skip(r"'([^']*)'"):
                words[-1] += literal[1]
            elif escape := self._skip(r'\\([$`"\\\n])' if is_quoted else r"\\(.|\n)"):
                words[-1] += escape[1].strip("\n")
            else:
                self._at, words[-1] = self._at + 1, words[-1] + character
        if sum(map(len, words)) > _MAX_CHARACTERS:
            raise ValueError(f"a value in it is over {_MAX_CHARACTERS} characters long")
        return [word for word in words if word] or [""]

    def _expansion(self) -> str:
        if self._skip(r"\$(?=\(\()"):
            return self._calculate(self._parenthesized())
        if self._skip(r"\$(?=\()"):
            return f"{UNKNOWN}the output of {self._parenthesized()}"
        if command := self._skip(r"`[^`]*`"):
            return f"{UNKNOWN}the output of {command[0]}"
        if plain := self._skip(r"\$(?:(\d|\w+)|\{(\w+)\})"):
            return " ".join(self._value(plain[1] or plain[2]))
        if braced := self._skip(r"\$\{(\w*)(:?[-=])?"):
            name, rest = braced[1], " ".join(self._word("}"))
            self._at += 1
            if not braced[2]:
                return f"{UNKNOWN}${{{name}{rest}}}"
            own = " ".join(self._variables.get(name, [os.environ.get(name, "")])) or rest
            if braced[2].endswith("="):
                self._variables[name] = [own]
            return own
        self._at += 1
        return self._text[self._at - 1]

    def _value(self, name: str) -> list[str]:
        return self._variables.get(name, [os.environ.get(name, f"{UNKNOWN}${name}, which is not set")])

    def _parenthesized(self) -> str:
        start, depth = self._at, 0
        while (character := self._peek()) and (depth or self._at == start):
            self._at, depth = self._at + 1, depth + {"(": 1, ")": -1}.get(character, 0)
        return self._text[start : self._at]

    def _calculate(self, expression: str) -> str:
        def value_of(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                result: int = _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
                return (result + 2**63) % 2**64 - 2**63
            return int(self._value(node.id)[0] if isinstance(node, ast.Name) else node.value)

        try:
            return str(value_of(ast.parse(re.sub(r"[${}]", "", expression), mode="eval").body))
        except (SyntaxError, ValueError, LookupError, AttributeError, TypeError, ArithmeticError):
            return f"{UNKNOWN}${expression}"

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match
