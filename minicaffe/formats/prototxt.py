"""Nets and solvers as text."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from minicaffe.errors import CaffeError, Position, printable
from minicaffe.formats import binary, forks, plugins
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
# Caffe lets space come between a minus and its number, and Python's parser does not.
_LONE_SIGN = re.compile(rf"{STRING}|#.*|-((?:\s|#.*+)++)(?=[\w.])", re.ASCII)


def read(path: PathLike, unknown: list[CaffeError] | None = None) -> Document:
    """A net or a solver, whichever the file holds. Given `unknown`, such fields go there."""
    text = read_definition(path)
    return _load(text, os.fspath(path), _kind(text) or NetParameter, path, unknown)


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
        whole = plugins.converted(message, plugins.extended(type(message)))
        file.write(text_format.MessageToString(whole, as_utf8=True).encode())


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


def _load(
    text: str, name: str, kind: Any, path: PathLike | None = None, unknown: list[CaffeError] | None = None
) -> Document:
    outline = Outline(text, printable(name), plugins.extended(kind).DESCRIPTOR)
    if surplus := next(itertools.islice(_LAYER_START.finditer(text), MAX_LAYERS, None), None):
        message = f"the net is over the limit of {MAX_LAYERS:,} layers"
        raise CaffeError(message, position=outline.position(*surplus.span()))
    try:
        parsed = _parse(text, kind)
    except (text_format.ParseError, ValueError):
        plugins.load_installed()
        text = _LONE_SIGN.sub(lambda found: f"{found[1]}-" if found[1] else found[0], text)
        outline = Outline(text, outline.file, plugins.extended(kind).DESCRIPTOR)
        parsed = _parse_with_care(outline, kind, unknown)
    document = Document(parsed, path, outline.locate)
    return upgrade_net(document) if kind is NetParameter else upgrade_solver(document)


def _parse(text: str, kind: Any) -> Any:
    if not _PLAIN.fullmatch(text):
        raise text_format.ParseError("unexpected character")
    return plugins.converted(text_format.Parse(text, plugins.extended(kind)()), kind)


def _parse_with_care(outline: Outline, kind: Any, unknown: list[CaffeError] | None) -> Any:
    """For a text that protobuf refuses as it stands."""
    faults, readable = diagnose(outline)
    if (
        faults
        and _kind(outline.text) not in (kind, None)
        and faults[0].message.startswith(("a net has", "a solver has"))
    ):
        given, wanted = ("solver", "net") if kind is NetParameter else ("net", "solver")
        faults[0].help = f"this is a {given} file, where a {wanted} is needed"
    for fault in faults:
        if unknown is None or not isinstance(fault, forks.Unknown):
            raise fault
        unknown.append(fault)
    try:
        return _parse(readable, kind)
    except (text_format.ParseError, ValueError) as error:
        raise CaffeError(printable(str(error)[:200]), position=Position(outline.file, 1)) from None
