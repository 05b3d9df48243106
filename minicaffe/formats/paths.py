"""Finding, opening and safely replacing the files that users name."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from minicaffe.errors import CaffeError, MissingData, Position, printable, quoted

PathLike = str | os.PathLike[str]
AnyPath = PathLike | bytes  # what pycaffe's calls take
PARTIAL = ".part"  # ends the name of a file that is still being written
_IS_ASCII_LOCALE = sys.getfilesystemencoding() == "ascii"


def resolve(path: PathLike, folder: PathLike) -> Path:
    """A path written inside a file: relative to the working directory, as in Caffe, else to `folder`."""
    places = [Path(native(path)), Path(folder, native(path))]
    for place in places:
        if os.fspath(path) and os.path.exists(place):
            return place
    refuse_escapes(path, MissingData)
    tried = dict.fromkeys(quoted(os.path.abspath(place)) for place in places)
    raise MissingData(f"cannot find {quoted(path)}", help=f"looked for {' and '.join(tried)}")


def native(path: PathLike) -> str:
    """A path from a UTF-8 file, as Python must spell it in an ASCII locale to reach the same bytes."""
    text = os.fspath(path)
    return os.fsdecode(text.encode(errors="surrogateescape")) if _IS_ASCII_LOCALE else text


def refuse_escapes(path: PathLike, kind: type[CaffeError] = CaffeError) -> None:
    """Raise if a prototxt has turned part of a Windows path, such as "\\train", into a control character."""
    if found := re.search("[\x01-\r]", os.fspath(path)):
        message = f"in the path {quoted(path)}, {printable(found[0])} is an escape, and not a backslash"
        raise kind(message, help="write / or \\\\ between the folders")


def stored_name(name: bytes | str) -> str:
    """A file's name from inside a binary file. On Windows, `os.fsdecode` refuses what is not UTF-8."""
    return (
        name.decode(sys.getfilesystemencoding(), "surrogateescape")
        if isinstance(name, bytes)
        else os.fspath(name)
    )


@contextmanager
def reporting(action: str, path: PathLike) -> Iterator[None]:
    """Turn the system's refusal into "cannot `action` `path`: reason"."""
    if "\0" in os.fspath(path):
        raise CaffeError(f"cannot {action} {quoted(path)}: the name holds a NUL character")
    try:
        yield
    except OSError as error:
        is_folder = action == "open" and os.path.isdir(path)  # which Windows reports as a lack of permission
        reason = os.strerror(errno.EISDIR) if is_folder else error.strerror or error
        raise CaffeError(f"cannot {action} {quoted(path)}: {reason}") from error


def read_text(path: PathLike, limit: int | None = None) -> str:
    """A user's text file, with no BOM and with "\\n" ending each line.

    Bytes that are not UTF-8 survive as surrogates: harmless in a comment, and right in a file name.
    """
    with reporting("open", path), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(-1 if limit is None else limit + 1)
    if (at := text.find("\0")) >= 0:
        where = Position(os.fspath(path), text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at))
        message = "the file holds a NUL byte, so it is binary or UTF-16, where UTF-8 text is needed"
        raise CaffeError(message, position=where, help="if it is the right file, save it as UTF-8")
    if limit is not None and len(text) > limit:
        raise CaffeError(f"{quoted(path)} is over the limit of {limit >> 20} MiB for a file of its kind")
    return text


def refuse_other_encodings(path: PathLike, text: str, first_line: int = 1) -> None:
    """Raise if `text`, all or part of what `read_text` gave, held bytes that are not UTF-8."""
    if found := re.search("[\udc80-\udcff]", text):
        at = found.start()
        where = Position(os.fspath(path), text.count("\n", 0, at) + first_line, at - text.rfind("\n", 0, at))
        raise CaffeError("this is not UTF-8 text", position=where, help="save the file as UTF-8")


def refuse_failed_download(path: PathLike, start: bytes) -> None:
    """Raise if a file that begins with `start` is one of the things that people get in place of a model."""
    again = "if it was downloaded, fetch it again"
    if not start:
        raise CaffeError(f"{quoted(path)} is empty", help=again)
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        raise CaffeError(f"{quoted(path)} is an HTML page", help=f"{again}, from its raw or direct link")
    if start.startswith(b"version https://git-lfs"):
        raise CaffeError(f"{quoted(path)} is a Git LFS pointer", help="run `git lfs pull` to get the file")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once it is whole and on the disk."""
    with reporting("write", path):
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must stay what it is
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:60]}.{os.urandom(4).hex()}{PARTIAL}")
        try:
            with open(partial, "x+b") as file:
                with suppress(OSError):
                    shutil.copymode(target, partial)
                yield file
                sync(file)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(target.parent)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut, on the systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
