"""MXNet's `-symbol.json` and `.params` files, from every release up to 1.9."""

from __future__ import annotations

import json
import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from minicaffe.errors import CaffeError, Position, quoted
from minicaffe.formats import binary
from minicaffe.formats.blobs import check_shape
from minicaffe.formats.paths import PathLike
from minicaffe.formats.prototxt import MAX_LAYERS, read_definition
from minicaffe.formats.wire import Damaged, Truncated

Output = tuple[int, int]  # a node's index, and which of its outputs

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_BFLOAT16 = 12
_DTYPES = dict(enumerate(("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "u1"))) | {_BFLOAT16: "<u2"}


class Node(NamedTuple):
    op: str  # "null" for a variable
    name: str
    attrs: dict[str, str]
    inputs: list[Output]


class Symbol(NamedTuple):
    nodes: list[Node]  # each reads only earlier ones
    heads: list[Output]


def read_symbol(path: PathLike) -> Symbol:
    text = read_definition(path)
    try:
        graph = json.loads(text)
        if len(graph["nodes"]) > MAX_LAYERS:
            raise CaffeError(f"{quoted(path)} is over the limit of {MAX_LAYERS:,} nodes")
        nodes = [_node(node, index) for index, node in enumerate(graph["nodes"])]
        if not graph["heads"]:
            raise ValueError("it has no outputs")
        return Symbol(nodes, [_output(head, len(nodes)) for head in graph["heads"]])
    except json.JSONDecodeError as fault:
        where = Position(os.fspath(path), fault.lineno, fault.colno, 1, text.split("\n")[fault.lineno - 1])
        message = f"not an MXNet symbol file, which is JSON: {fault.msg.lower()}"
        raise CaffeError(
            message, position=where, help="give the -symbol.json file as MXNet wrote it"
        ) from None
    except (KeyError, TypeError, ValueError, RecursionError) as fault:
        reason = f"it lacks {fault}" if isinstance(fault, KeyError) else fault
        raise CaffeError(f"{quoted(path)} is not an MXNet symbol file: {reason}") from None


def _node(node: Any, index: int) -> Node:
    op, name = (str(node[key]).encode(errors="replace").decode() for key in ("op", "name"))
    # Three generations of MXNet kept attributes under three keys.
    attrs = {k: str(v) for key in ("attr", "param", "attrs") for k, v in dict(node.get(key) or {}).items()}
    return Node(op, name, attrs, [_output(entry, index) for entry in node["inputs"]])


def _output(entry: Any, limit: int) -> Output:
    node, which, *_ = entry
    if not (type(node) is type(which) is int and 0 <= node < limit and which >= 0):
        raise ValueError(f"{entry!a:.40} does not name an output of an earlier node")
    return node, which


class _Cursor:
    def __init__(self, content: memoryview) -> None:
        self.content, self.at = content, 0

    def take(self, size: int) -> memoryview:
        self.at += size
        if self.at > len(self.content):
            raise Truncated(f"it ends at byte {len(self.content):,}")
        return self.content[self.at - size : self.at]

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0])


def read_params(path: PathLike) -> dict[str, np.ndarray]:
    """The float32 arrays by their variables' names. They may be read-only views of the file's bytes."""
    with binary.opened(path, binary.MXNET) as content:
        assert content is not None
        cursor = _Cursor(content)
        cursor.take(16)
        count = cursor.number("Q")
        if count > MAX_LAYERS:
            raise Damaged(f"it is over the limit of {MAX_LAYERS:,} arrays")
        arrays = [_array(cursor) for _ in range(count)]
        if cursor.number("Q") != count:
            raise Damaged("its arrays have no names")
        names = [str(cursor.take(cursor.number("Q")), "utf-8", "replace") for _ in arrays]
    return {name.removeprefix("arg:").removeprefix("aux:"): array for name, array in zip(names, arrays)}


def _array(cursor: _Cursor) -> np.ndarray:
    version = cursor.number("I")
    if version in (_V2, _V3) and cursor.number("i") != 0:
        raise Damaged("it holds a sparse array, which cannot be imported")
    versioned = version in (_V1, _V2, _V3)
    axes = cursor.number("i") if versioned else version
    if axes == (-1 if version == _V3 else 0):
        return np.zeros(0, np.float32)
    if not 0 <= axes <= 32:
        raise Damaged(f"an array has {axes} axes")
    shape = [cursor.number("q" if versioned else "I") for _ in range(axes)]
    check_shape(shape)
    cursor.take(8)  # the device that it was saved from
    code = cursor.number("i")
    if code not in _DTYPES:
        raise Damaged(f"an array has the unknown type {code}")
    dtype = np.dtype(_DTYPES[code])
    values = np.frombuffer(cursor.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if code == _BFLOAT16:  # the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return values.astype(np.float32, copy=False)
