"""Splits protobuf's text format into fields without a schema, so that edits keep the other text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.text_encoding import CUnescape

_TOKEN = re.compile(
    r"""\#[^\n]*|(?P<token>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|[^\s\ufeff])"""
)
_CLOSING_BRACKETS = {"{": "}", "<": ">"}


@dataclass(frozen=True)
class Message:
    fields: list["Field"]
    start: int
    """The offset after the opening bracket."""

    def get_fields(self, *names: str) -> list["Field"]:
        return [field for field in self.fields if field.name in names]

    def get_scalars(self, name: str) -> list[str]:
        values = (value for field in self.get_fields(name) for value in field.values)
        return [value for value in values if isinstance(value, str)]

    def get_messages(self, name: str) -> list["Message"]:
        values = (value for field in self.get_fields(name) for value in field.values)
        return [value for value in values if isinstance(value, Message)]


@dataclass(frozen=True)
class Field:
    name: str
    values: list[str | Message]
    """Strings are unquoted."""
    start: int
    end: int


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [match for match in _TOKEN.finditer(text) if match["token"]][::-1]
        self._offset = 0

    def _peek_token(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _take_token(self) -> str:
        if not self._tokens:
            raise ValueError("it ends inside a field")
        self._offset = self._tokens[-1].end()
        return self._tokens.pop()[0]

    def _skip_token(self, *choices: str) -> bool:
        return self._peek_token() in choices and bool(self._take_token())

    def _take_word(self) -> str:
        if not re.fullmatch(r"[\w.+-]+", token := self._take_token()):
            line = self._text.count("\n", 0, self._offset) + 1
            raise ValueError(f"line {line} has an unexpected {token!r}")
        return token

    def _parse_value(self) -> str | Message:
        if self._peek_token() in _CLOSING_BRACKETS:
            return self.parse_message(_CLOSING_BRACKETS[self._take_token()])
        parts = []
        while len(self._peek_token()) > 1 and self._peek_token()[0] in "\"'":
            parts.append(CUnescape(self._take_token()[1:-1]))
        return b"".join(parts).decode(errors="replace") if parts else self._take_word()

    def _iterate_list(self) -> Iterator[str | Message]:
        while not self._skip_token("]"):
            yield self._parse_value()
            self._skip_token(",")

    def parse_message(self, closing_bracket: str) -> Message:
        message = Message([], self._offset)
        while self._peek_token() != closing_bracket:
            name = self._take_word()
            start = self._offset - len(name)
            self._skip_token(":")
            values = list(self._iterate_list()) if self._skip_token("[") else [self._parse_value()]
            self._skip_token(",", ";")
            message.fields.append(Field(name, values, start, self._offset))
        if closing_bracket:
            self._take_token()
        return message


def parse_textproto(text: str) -> Message:
    """Return the top-level message. Raises ValueError if `text` is malformed."""
    try:
        return _Parser(text).parse_message("")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
