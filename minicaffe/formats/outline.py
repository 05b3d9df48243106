"""Where each field of a prototxt is written, which protobuf's parser does not tell."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from minicaffe.errors import FieldPath, Position

STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
# protobuf's tokens, but for taking adjacent strings as one.
_TOKEN = re.compile(rf"#.*|((?:{STRING})(?:(?:\s|#.*+)*+(?:{STRING}))*+|[\w.+-]+|[^ \t\r\n\f\v])", re.ASCII)
_CLOSERS = {"{": "}", "<": ">"}
# BVLC's fields of one value that forks repeat. Where a file does, the values are read into another field.
REPEATED_IN_FORKS = {
    "caffe.PoolingParameter.kernel_size": "kernel_shape { dim: [%s] }",
    "caffe.PoolingParameter.stride": "stride_shape { dim: [%s] }",
    "caffe.PoolingParameter.pad": "pad_shape { dim: [%s] }",
    "caffe.SolverParameter.device_id": "device_ids: [%s]",
}


class Token(NamedTuple):
    text: str  # empty at the end of the file
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Entry(NamedTuple):
    """One value of one field. A message's value is its opening brace."""

    path: FieldPath
    field: Any  # its descriptor
    name: Token
    value: Token


class Stranger(NamedTuple):
    """A field that the message `owner` at `path` does not have. It has been skipped, up to `end`."""

    path: FieldPath
    owner: Any
    name: Token
    end: int


class Unexpected(Exception):
    """`token` stands where `wanted` should, within the message of type `owner` at `path`."""

    def __init__(self, token: Token, wanted: str, path: FieldPath, owner: Any) -> None:
        self.token, self.wanted, self.path, self.owner = token, wanted, path, owner


def tokens(text: str) -> Iterator[Token]:
    return (Token(match[1], match.start()) for match in _TOKEN.finditer(text) if match[1])


def is_repeated(field: Any) -> bool:
    return not field.has_presence  # true of proto2, and spelled alike in every version of protobuf


class _Walk:
    """The schema has no cycle and unknown fields are skipped in a loop, so the recursion is shallow."""

    def __init__(self, text: str) -> None:
        self.rest = tokens(text)
        self.token = self.last = Token("", len(text.rstrip()))
        self.take()

    def take(self) -> Token:
        taken, self.token = self.token, next(self.rest, self.last)
        return taken

    def skip(self, *texts: str) -> bool:
        return self.token.text in texts and bool(self.take())

    def skip_value(self) -> int:
        """Gives where it ends."""
        self.skip(":")
        depth = 0
        while True:
            token = self.take()
            depth += (token.text in ("{", "<", "[")) - (token.text in ("}", ">", "]"))
            if depth <= 0 or not token.text:
                return token.end

    def message(self, owner: Any, path: FieldPath, closer: str) -> Iterator[Entry | Stranger]:
        counts: Counter[str] = Counter()
        while self.token.text != closer:
            name = self.take()
            field = owner.fields_by_name.get(name.text) if name.text.isidentifier() else None
            if field is None and name.text.isidentifier():
                yield Stranger(path, owner, name, self.skip_value())
                self.skip(",", ";")
                continue
            if field is None:
                raise Unexpected(name, "a field name", path, owner)
            if not self.skip(":") and not field.message_type:
                raise Unexpected(self.token, f'":" after "{name.text}"', path, owner)
            listed = (is_repeated(field) or field.full_name in REPEATED_IN_FORKS) and self.skip("[")
            more = not (listed and self.skip("]"))
            while more:
                at = (*path, name.text, counts[name.text]) if is_repeated(field) else (*path, name.text)
                counts[name.text] += 1
                value = self.take()
                yield Entry(at, field, name, value)
                if field.message_type:
                    if value.text not in _CLOSERS:
                        raise Unexpected(value, f'"{{" after "{name.text}"', path, owner)
                    yield from self.message(field.message_type, at, _CLOSERS[value.text])
                more = listed and not self.skip("]")
                if more and not self.skip(","):
                    raise Unexpected(self.token, '"," or "]"', path, owner)
            self.skip(",", ";")
        self.take()


class Outline:
    """The text of one message. Nothing is scanned until a position is wanted."""

    def __init__(self, text: str, file: str, descriptor: Any) -> None:
        self.text, self.file, self.descriptor = text, file, descriptor

    def entries(self) -> Iterator[Entry | Stranger]:
        """Every field in file order. Raises Unexpected where the text breaks the grammar."""
        return _Walk(self.text).message(self.descriptor, (), "")

    @cached_property
    def is_balanced(self) -> bool:
        return not sum((text in _CLOSERS) - (text in ("}", ">")) for text, _ in tokens(self.text))

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def position(self, start: int, end: int) -> Position:
        number = bisect.bisect(self._line_starts, start)
        first = self._line_starts[number - 1]
        stop = self.text.find("\n", start)
        line = self.text[first : stop if stop >= 0 else None].rstrip("\r")
        length = min(end, first + len(line)) - start
        return Position(self.file, number, start - first + 1, length, line)

    @cached_property
    def _spans(self) -> dict[FieldPath, tuple[int, int]]:
        spans: dict[FieldPath, tuple[int, int]] = {}
        previous = None
        for path, field, name, value in (entry for entry in self.entries() if isinstance(entry, Entry)):
            if name == previous:  # a later item of a [list]
                spans[path] = value.start, value.end
            else:
                spans[path] = name.start, name.end if field.message_type else value.end
            if path[-1] == 0:
                spans[path[:-1]] = spans[path]
            previous = name
        return spans

    def locate(self, path: FieldPath) -> Position:
        """Where the field is written, or else its nearest ancestor, or else the top of the file."""
        for length in range(len(path), 0, -1):
            if path[:length] in self._spans:
                return self.position(*self._spans[path[:length]])
        return Position(self.file, 1)
