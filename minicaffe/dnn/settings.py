"""A layer's settings as OpenCV gives them to a registered class: flat, and read without a schema."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf import text_encoding

from minicaffe.formats.outline import Token, tokens


class Field(NamedTuple):
    name: str
    values: list[Any]  # scalars, or for a message one list of fields
    start: int
    end: int


class WrittenLayer(NamedTuple):
    """One `layer { ... }` of a prototxt."""

    fields: list[Field]

    def text(self, name: str) -> str:
        return next(
            (str(field.values[0]) for field in self.fields if field.name == name and field.values), ""
        )

    @property
    def blocks(self) -> list[Field]:
        return [field for field in self.fields if field.name.endswith("_param")]

    @property
    def params(self) -> dict[str, Any]:
        """A repeated setting is a tuple."""
        found = defaultdict(list)
        for name, value in _leaves(self.blocks):
            found[name].append(value)
        return {name: values[0] if len(values) == 1 else tuple(values) for name, values in found.items()}


def written_layers(text: str) -> list[WrittenLayer]:
    """There are none if the text is malformed, which the parser will explain."""
    rest, fields = list(tokens(text))[::-1], []
    try:
        while rest:
            fields.append(_field(rest))
    except (IndexError, RecursionError):
        return []
    messages = (value for field in fields if field.name == "layer" for value in field.values)
    return [WrittenLayer(message) for message in messages if isinstance(message, list)]


def _field(rest: list[Token]) -> Field:
    """Take a field from the end of `rest`, which is reversed."""
    name, values = rest.pop(), []
    _skip(rest, ":")
    if _skip(rest, "["):
        while not (last := _skip(rest, "]")):
            values.append(_value(rest)[0])
            _skip(rest, ",")
    else:
        value, last = _value(rest)
        values.append(value)
    return Field(name.text, values, name.start, (_skip(rest, ",", ";") or last).end)


def _value(rest: list[Token]) -> tuple[Any, Token]:
    """A value, and its last token."""
    if not _skip(rest, "{", "<"):
        return _scalar(rest[-1].text), rest.pop()
    fields = []
    while not (last := _skip(rest, "}", ">")):
        fields.append(_field(rest))
    return fields, last


def _skip(rest: list[Token], *texts: str) -> Token | None:
    return rest.pop() if rest and rest[-1].text in texts else None


def _scalar(text: str) -> Any:
    with contextlib.suppress(ValueError):
        if text[0] in "\"'":
            return text_encoding.CUnescape(text[1:-1]).decode()
        if text.lstrip("+-").isdecimal():
            return int(text)
        if text[0] in "+-.0123456789":
            return float(text.removesuffix("f"))
    return {"true": 1, "false": 0}.get(text, text)


def _leaves(fields: list[Field]) -> Iterator[tuple[str, Any]]:
    for field in fields:
        for value in field.values:
            yield from _leaves(value) if isinstance(value, list) else [(field.name, value)]
