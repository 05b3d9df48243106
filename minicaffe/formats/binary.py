"""Opening a binary model file, and saying what it is when it is the wrong thing."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.message import DecodeError

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.paths import PathLike, refuse_failed_download, reporting
from minicaffe.formats.wire import Damaged, Truncated

MAX_FILE = 16 << 30

WEIGHTS = "a Caffe weights file"
STATE = "a solver state"
BLOB = "a single blob, such as a mean image"
HDF5 = "an HDF5 file"
MXNET = "an MXNet parameter file"
TEXT = "a text file"
_ARCHIVE, _ONNX = "an archive", "an ONNX model"

# What a file is, by how it starts. Weights may start with almost any field, so they are what is left.
_SIGNATURES = {
    HDF5: rb"\x89HDF\r\n",
    MXNET: rb"\x12\x01\0{14}",
    _ARCHIVE: rb"PK\x03\x04|\x1f\x8b|BZh|7z\xbc\xaf|Rar!|\xfd7zXZ|.{257}ustar[\0 ]",
    "a NumPy array": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "full of zeros": rb"\0{16}",
    BLOB: rb"\x08[\x80-\xff]*[\0-\x7f]\x10|\x10[\1-\x7f]\x18|\x2a|\x3a[\0-\x7f][\x08\x0a]|\x42\x08",
    TEXT: rb"[^\0-\x08\x0e-\x1f]*\Z",
    STATE: rb"\x08",
}
# Weights are what is left above. This is more: a net's name, perhaps, and then the start of a layer.
_NET_START = rb"(\n.{1,400}?)?(\xa2\x06|\x12)[\x80-\xff]*[\0-\x7f][\n\x12\x1a\x22]"
_CURES = {
    WEIGHTS: "give it with --weights; --snapshot takes the .solverstate file",
    STATE: "resume from it with --snapshot; --weights takes the .caffemodel file",
    MXNET: "`minicaffe import-mxnet` converts it",
    TEXT: "if it is a prototxt, two arguments may be swapped",
    _ARCHIVE: "unpack it first",
}


def kind_of(path: PathLike, start: bytes) -> str:
    """What a file is, given its first few thousand bytes."""
    kind = next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, start, re.S)), WEIGHTS)
    if kind == TEXT:
        refuse_failed_download(path, start)
    return _ONNX if kind == STATE and os.fspath(path).endswith(".onnx") else kind


def is_binary(path: PathLike) -> bool:
    """Whether a file is for `opened` to judge, and not for a reader of text. UTF-16 counts as text."""
    with reporting("open", path), open(path, "rb") as file:
        start = file.read(4096)
    return kind_of(path, start) != TEXT and not start.startswith((b"\xff\xfe", b"\xfe\xff"))


def refuse_in_place_of_text(path: PathLike) -> None:
    """Raise if the file is of a known binary kind, such as weights given where their prototxt belongs."""
    with reporting("open", path), open(path, "rb") as file:
        start = file.read(4096)
    kind = kind_of(path, start)
    if not (re.match(_NET_START, start, re.S) if kind == WEIGHTS else b"\0" in start):
        return
    swapped = "two arguments may be swapped: the prototxt comes first, and then the weights"
    cure = swapped if kind in (WEIGHTS, HDF5) else _CURES.get(kind)
    raise CaffeError(f"{quoted(path)} is {kind}, not a prototxt", help=cure)


def wrong_kind(path: PathLike, found: str, wanted: str) -> CaffeError:
    applies = found not in (WEIGHTS, STATE) or wanted in (WEIGHTS, STATE)
    return CaffeError(f"{quoted(path)} is {found}, not {wanted}", help=_CURES.get(found) if applies else None)


@contextmanager
def opened(path: PathLike, wanted: str, hdf5: bool = False) -> Iterator[memoryview | None]:
    """The bytes of a file of kind `wanted`, or None for an HDF5 file if `hdf5` allows one.

    Faults found while the bytes are decoded become errors that name the file.
    """
    again = "the download or copy may have stopped early: fetch the file again"
    try:
        with reporting("open", path), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_FILE:
                raise CaffeError(f"{quoted(path)} is over the limit of {MAX_FILE >> 30} GiB")
            found = kind_of(path, file.peek()[:4096])
            if found != wanted and not (hdf5 and found == HDF5):
                raise wrong_kind(path, found, wanted)
            content = None if found == HDF5 else memoryview(file.read(size or -1))  # a pipe has no size
        yield content
    except Truncated as fault:
        raise CaffeError(f"{quoted(path)} is truncated: {fault}", help=again) from None
    except (Damaged, DecodeError) as fault:
        raise CaffeError(f"{quoted(path)} is damaged, or is not {wanted}: {fault}") from None
    except MemoryError:
        raise CaffeError(f"there is not enough memory to read {quoted(path)}") from None
