"""Reading on past unknown fields, so that one run of `check` can report them all."""

from __future__ import annotations

import re

from minicaffe.errors import CaffeError, Position
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.outline import tokens
from minicaffe.formats.paths import PathLike

MOST_FAULTS = 10  # each costs one more reading of the file


def read_past_faults(path: PathLike) -> tuple[Document | None, list[CaffeError]]:
    """The file without its unknown fields, and their errors. Any other fault in the text ends the reading."""
    text, faults = None, list[CaffeError]()
    while len(faults) < MOST_FAULTS:
        try:
            text = prototxt.read_definition(path) if text is None else text
            return prototxt.read(path, text), faults
        except CaffeError as error:
            faults.append(error)
            # After a missing brace, every later field seems unknown.
            if not (text and error.position and " has no field " in error.message) or '"}"' in (
                error.help or ""
            ):
                break
            text = _without_field(text, error.position)
    return None, faults


def _without_field(text: str, name: Position) -> str:
    """With spaces in place of the field and its value, so that all else keeps its position."""
    start = sum(len(line) + 1 for line in text.split("\n")[: name.line - 1]) + name.column - 1
    depth, end = 0, len(text)
    for word, offset in tokens(text[start:]):
        depth += (word in ("{", "<", "[")) - (word in ("}", ">", "]"))
        if offset and word not in (":", "-") and depth <= 0:
            end = start + offset + (len(word) if depth == 0 else 0)
            break
    return text[:start] + re.sub(r"[^\n]", " ", text[start:end]) + text[end:]
