"""Nets and solvers as text."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from minicaffe.errors import CaffeError, Position, printable
from minicaffe.formats import binary
from minicaffe.formats.diagnosis import diagnose
from minicaffe.formats.document import Document
from minicaffe.formats.outline import STRING, Outline, tokens
from minicaffe.formats.paths import PathLike, atomic_write, read_text, refuse_failed_download
from minicaffe.formats.upgrade import upgrade_net, upgrade_solver
from minicaffe.proto.caffe_pb2 import NetParameter, SolverParameter

MAX_TEXT = 32 << 20
MAX_LAYERS = 100_000

_LAYER_START = re.compile(r"layers?\s*+:?\s*+[{<]")
# Outside strings and comments Caffe takes only plain ASCII, though Python's parser lets some more by.
_PLAIN = re.compile(rf"""(?:[\t-\r !$-&(-~]++|#.*+|{STRING})*+""")


def read(path: PathLike, text: str | None = None) -> Document:
    """A net or a solver, whichever the file holds. `text` stands in for its contents."""
    text = read_definition(path) if text is None else text
    return _load(text, os.fspath(path), _kind(text) or NetParameter, path)


def read_net(path: PathLike) -> Document:
    return _load(read_definition(path), os.fspath(path), NetParameter, path)


def read_solver(path: PathLike) -> Document:
    return _load(read_definition(path), os.fspath(path), SolverParameter, path)


def parse_net(text: str, name: str = "<string>") -> Document:
    return _load(text, name, NetParameter)


def parse_solver(text: str, name: str = "<string>") -> Document:
    return _load(text, name, SolverParameter)


def write(message: Message, path: PathLike) -> None:
    with atomic_write(path) as file:
        file.write(text_format.MessageToString(message, as_utf8=True).encode())


def read_definition(path: PathLike) -> str:
    """The text of a file that describes a model."""
    if os.path.isfile(path):  # a pipe can be read only once
        binary.refuse_in_place_of_text(path)
    text = read_text(path, MAX_TEXT)
    refuse_failed_download(path, text[:200].encode(errors="replace"))
    return text


def _kind(text: str) -> Any:
    """The message type to which the first telling field belongs. Both types have `debug_info`."""
    for word, _ in itertools.islice(tokens(text), 100):
        kinds = [k for k in (NetParameter, SolverParameter) if word in set(k.DESCRIPTOR.fields_by_name)]
        if len(kinds) == 1:
            return kinds[0]
    return None


def _load(text: str, name: str, kind: Any, path: PathLike | None = None) -> Document:
    outline = Outline(text, printable(name), kind.DESCRIPTOR)
    if surplus := next(itertools.islice(_LAYER_START.finditer(text), MAX_LAYERS, None), None):
        message = f"the net is over the limit of {MAX_LAYERS:,} layers"
        raise CaffeError(message, position=outline.position(*surplus.span()))
    parsed = kind()
    try:
        if not _PLAIN.fullmatch(text):
            raise text_format.ParseError("unexpected character")
        text_format.Parse(text, parsed)
    except (text_format.ParseError, ValueError) as error:
        where = Position(outline.file, 1)
        fault = diagnose(outline) or CaffeError(printable(str(error)[:200]), position=where)
        if _kind(text) not in (kind, None) and fault.message.startswith(("a net has", "a solver has")):
            given, wanted = ("solver", "net") if kind is NetParameter else ("net", "solver")
            fault.help = f"this is a {given} file, where a {wanted} is needed"
        raise fault from None
    document = Document(parsed, path, outline.locate)
    return upgrade_net(document) if kind is NetParameter else upgrade_solver(document)
