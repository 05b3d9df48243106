"""Text files that list images, HDF5 files or class names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from minicaffe.data import images
from minicaffe.errors import CaffeError, MissingData, Position, quoted
from minicaffe.formats.paths import native, read_text, refuse_escapes, refuse_other_encodings

_LABELLED = re.compile(r"(.*?\S)\s+([+-]?\d{1,9})(?:\.0*)?(?:\s+#.*)?")
_NUMBERS = re.compile(r"(.*?\S)((?:[\s,;]+[+-]?[\d.]+(?:e[+-]?\d+)?)+)")
_COMMENT = re.compile(r"\s+#(\s.*)?$")


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def names_in(path: Path, count: int) -> list[str]:
    """The names of a file with one on each line, for `count` classes (0 if that is not known).

    Every line up to the last that is not empty is a name, be it a space or a "#", as in a text reader's
    alphabet. Comments and empty lines are left out only if that makes the count right.
    """
    text = read_text(path)
    lines = [line.strip() or line for line in text.rstrip("\n").split("\n")]
    while 0 < count < len(lines) and not lines[-1].strip():
        lines.pop()
    uncommented = [line for line in lines if not line.startswith("#")]
    readings = (lines, uncommented, *([line for line in each if line] for each in (lines, uncommented)))
    names = next((names for names in readings if len(names) == count), lines)
    kept = set(names)
    refuse_other_encodings(path, "\n".join(line if line in kept else "" for line in lines))
    return names


def locate(name: str, folders: Sequence[Path]) -> Path | None:
    """The first of `folders` in which there is a file `name`, joined to it. Windows' slashes do too."""
    places = (folder / each for each in (native(name), native(name).replace("\\", "/")) for folder in folders)
    return next(filter(os.path.isfile, places), None)


class Entry(NamedTuple):
    name: str
    label: int
    line: int


class ImageList:
    """A list with a path and a whole-number label on each line, or with only paths, whose labels are 0.

    A path is put after `root`, and tried from the working directory, `folder` and the list's own folder.
    """

    def __init__(self, path: Path, root: str = "", folder: Path = Path()) -> None:
        if path.suffix.lower() in images.FORMATS:
            cure = "give a text file with an image's path and its label on each line"
            raise CaffeError(f"{quoted(path)} is one image, where a list of images is wanted", help=cure)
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
            self._refuse_labels(bare[0], False)
            raise CaffeError("this line has no label", position=self.position(bare[0]), help=cure)
        self.labelled = not bare
        self.entries += bare
        if not self.entries:
            raise CaffeError(f"{quoted(path)} lists no images")
        self._refuse_labels(self.entries[0], self.labelled)

    def __len__(self) -> int:
        return len(self.entries)

    def file(self, entry: Entry) -> Path:
        found = locate(self.root + entry.name, self.folders)
        if found is None:
            self._refuse_labels(entry, self.labelled)
            refuse_other_encodings(self.path, entry.name, entry.line)
            refuse_escapes(self.root, MissingData)
            tried = " and ".join(dict.fromkeys(map(quoted, self.folders)))
            cure = f"looked in {tried}" if self.labelled else "a line is a path, a space and a whole number"
            if PureWindowsPath(entry.name).drive and os.name != "nt":
                cure = "that is a Windows path, with a drive and backslashes; write it relative to the list"
            message = f"cannot find the image {quoted(self.root + entry.name)}"
            raise MissingData(message, position=self.position(entry), help=cure)
        return found

    def _refuse_labels(self, entry: Entry, has_label: bool) -> None:
        """Raise if the entry's name is a file's, followed by numbers that were meant as labels."""
        parts = _NUMBERS.fullmatch(entry.name)
        if not parts or locate(self.root + entry.name, self.folders):
            return
        if locate(self.root + parts[1], self.folders):
            numbers = re.split(r"[\s,;]+", parts[2])[1:]
            if len(numbers) > 1 or has_label:
                message = "this line has several labels, and an image list takes one"
                cure = "keep them in an npz or HDF5 file, or in a second database"
            else:
                message = "this line has no label that is a whole number after a space"
                cure = "write the image's path, a space, and its class; other targets go in an HDF5 file"
            raise CaffeError(message, position=self.position(entry), help=cure)

    def load(self, entry: Entry, channels: int) -> np.ndarray:
        with self.blaming(entry):
            return images.load(self.file(entry), channels)

    def load_stack(self, entries: Sequence[Entry], channels: int) -> np.ndarray | None:
        return images.load_stack(
            [native(self.root + entry.name) for entry in entries], self.folders, channels
        )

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
                refuse_other_encodings(path, line, number)
                where = Position(str(path), number, 1, len(line), line)
                raise MissingData(f"cannot find {quoted(line)}", position=where)
            files += filter(None, parts)
    if not files:
        raise CaffeError(f"{quoted(path)} lists no files")
    return files
