"""Text files that list images, HDF5 files or class names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.data import images
from minicaffe.errors import CaffeError, MissingData, Position, quoted
from minicaffe.formats.paths import read_text

_LABELLED = re.compile(r"(.*?\S)\s+([+-]?\d{1,9})(?:\.0*)?(?:\s+#.*)?")
_COMMENT = re.compile(r"\s+#(\s.*)?$")


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def locate(name: str, folders: Sequence[Path]) -> Path | None:
    """The first of `folders` in which there is a file `name`, joined to it."""
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)


class Entry(NamedTuple):
    name: str
    label: int
    line: int


class ImageList:
    """A list with a path and a whole-number label on each line, or with only paths, whose labels are 0.

    A path is put after `root`, and tried from the working directory, `folder` and the list's own folder.
    """

    def __init__(self, path: Path, root: str = "", folder: Path = Path()) -> None:
        self.path = path
        self.folders = [place.absolute() for place in (Path(), folder, path.parent)]
        # Caffe joins the two as they are, so a root may also be the start of a file's name.
        is_folder = root and any(os.path.isdir(place / root) for place in self.folders)
        self.root = os.path.join(root, "") if is_folder else root
        self.entries: list[Entry] = []
        bare: list[Entry] = []
        for number, line in lines_of(path):
            match = _LABELLED.fullmatch(line)
            name = match[1] if match else _COMMENT.sub("", line)
            if not line.startswith("#") or locate(self.root + name, self.folders):
                (self.entries if match else bare).append(Entry(name, int(match[2]) if match else 0, number))
        if self.entries and bare:
            cure = "write the image's path, a space, and its class as a whole number"
            raise CaffeError("this line has no label", position=self.position(bare[0]), help=cure)
        self.labelled = not bare
        self.entries += bare
        if not self.entries:
            raise CaffeError(f"{quoted(path)} lists no images")

    def __len__(self) -> int:
        return len(self.entries)

    def file(self, entry: Entry) -> Path:
        found = locate(self.root + entry.name, self.folders)
        if found is None:
            tried = " and ".join(dict.fromkeys(map(quoted, self.folders)))
            cure = f"looked in {tried}" if self.labelled else "a line is a path, a space and a whole number"
            message = f"cannot find the image {quoted(self.root + entry.name)}"
            raise MissingData(message, position=self.position(entry), help=cure)
        return found

    def load(self, entry: Entry, channels: int) -> np.ndarray:
        with self.blaming(entry):
            return images.load(self.file(entry), channels)

    @contextmanager
    def blaming(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except CaffeError as error:
            error.position = self.position(entry)
            raise

    def position(self, entry: Entry) -> Position:
        return Position(str(self.path), entry.line, 1, len(entry.name), entry.name)


def read_file_list(path: Path, folder: Path) -> list[Path]:
    """The files that an HDF5Data layer's source names: one a line, or several with spaces between."""
    folders = [place.absolute() for place in (Path(), folder, path.parent)]
    files = []
    for number, line in lines_of(path):
        line = _COMMENT.sub("", line)
        if whole := locate(line, folders):
            files.append(whole)
        elif not line.startswith("#"):
            parts = [locate(word, folders) for word in line.split()]
            if None in parts:
                where = Position(str(path), number, 1, len(line), line)
                raise MissingData(f"cannot find {quoted(line)}", position=where)
            files += filter(None, parts)
    if not files:
        raise CaffeError(f"{quoted(path)} lists no files")
    return files
