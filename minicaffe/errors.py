"""The exceptions that a user's mistake raises, and how they read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# A route through a message: field names, with an index after a repeated one.
FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Position:
    """A span within one line of a text file. Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1
    length: int = 1
    text: str = ""  # the whole line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, or the part of it round the span, with the span underlined."""
        start = max(0, self.column - 81)
        shown = printable(self.text[start : start + 160].replace("\t", " "))
        indent = len(printable(self.text[start : self.column - 1].replace("\t", " ")))
        gutter = " " * len(str(self.line))
        return f"  {self.line} | {shown}\n  {gutter} | {' ' * indent}{'^' * min(max(self.length, 1), 80)}"


class CaffeError(RuntimeError):
    """Something that the user can mend: what is wrong, where, and what to try.

    A layer gives only `field`, a path within its own message; the graph adds `layer` and `position`.
    """

    def __init__(
        self,
        message: str,
        *,
        help: str | None = None,
        position: Position | None = None,
        layer: str | None = None,
        field: FieldPath = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.help = help
        self.position = position
        self.layer = layer
        self.field = field

    def render(self, severity: str = "error") -> str:
        where = f"{self.position}: " if self.position else ""
        layer = f"layer {quoted(self.layer)}: " if self.layer is not None else ""
        lines = [f"{where}{severity}: {layer}{self.message}"]
        if self.position and self.position.text:
            lines.append(self.position.excerpt())
        if self.help:
            lines.append(f"  help: {self.help}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render().removeprefix("error: ")


class MissingData(CaffeError):
    """A file or database that a net names is absent. `check` goes on without it; running cannot."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(name: object) -> str:
    return f'"{printable(str(name))}"'


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) if len(shape) else "a scalar"


def near_misses(word: str, options: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Up to three of `options` that `word` may be a misspelling of, the likeliest first."""
    import difflib

    folded = {option.lower(): option for option in options if option != word}
    return [folded[match] for match in difflib.get_close_matches(word.lower(), folded, cutoff=cutoff)]


def did_you_mean(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = near_misses(word, options, cutoff)
    return f"did you mean {' or '.join(map(quoted, matches))}?" if matches else None
