"""Folders of images with boxes, in the layouts of Pascal VOC, COCO and YOLO.

In each, an image's class numbers count from 1, since 0 is the background.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minicaffe.data import box_files, images
from minicaffe.data.box_files import Box, coco_box, finite, parsing, read_rows, read_voc
from minicaffe.data.lists import lines_of
from minicaffe.errors import CaffeError, MissingData, did_you_mean, quoted
from minicaffe.formats.paths import read_text

_TRAIN, _TEST = ("trainval", "train"), ("val", "valid", "validation", "test")


class Entry(NamedTuple):
    image: Path
    boxes: list[Box]
    size: Sequence[float] | None  # the height and width that the corners refer to; None for the image's own
    split: str | None


class Contents(NamedTuple):
    names: list[str]  # of classes 1 and up
    train: list[Entry]
    test: list[Entry]


class BoxFolder:
    """The training or the test images of a folder. Without `labels`, the folder numbers its own classes."""

    def __init__(self, folder: Path, training: bool, holdout: float, labels: Mapping[str, int]) -> None:
        found = contents(folder, holdout)
        self.entries = found.train if training else found.test
        self.labels = labels or {name: label for label, name in enumerate(found.names, 1)}
        for entry in self.entries:  # now, and not in the middle of a run
            for name in {box.name for box in entry.boxes} - self.labels.keys():
                message = (
                    f"{quoted(entry.image)} shows a {quoted(name)}, which is not one of the net's classes"
                )
                raise CaffeError(message, help=did_you_mean(name, self.labels))

    def __len__(self) -> int:
        return len(self.entries)

    def read(self, index: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
        entry = self.entries[index]
        image = images.load(entry.image, channels)
        return image, box_files.objects_of(entry.boxes, self.labels, entry.size or image.shape[1:])


def contents(folder: Path, holdout: float = 0) -> Contents:
    """A folder with no test set gives up the share `holdout` for one. With 0, all of it is in both parts."""
    files = _files_under(folder)
    pictures = [path for path in files if path.suffix.lower() in images.FORMATS]
    for reader in _voc, _coco, _yolo:
        entries, names = reader(folder, files, pictures)
        if any(entry.boxes for entry in entries):
            return Contents(names, *_divided(folder, entries, holdout))
    cure = "it needs images, with Pascal VOC's XML files, COCO's JSON file, or YOLO's text files"
    raise CaffeError(f"{quoted(folder)} is neither a database nor a folder of images with boxes", help=cure)


def _files_under(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not images.is_hidden(name))
        found += [Path(parent, name) for name in sorted(names) if not images.is_hidden(name)]
    return found


def _split_of(folder: Path, path: Path) -> str | None:
    """From a name such as train/ or instances_val2017.json."""
    words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
    return next((word for word in words if word in _TRAIN + _TEST), None)


def _divided(folder: Path, entries: list[Entry], holdout: float) -> tuple[list[Entry], list[Entry]]:
    labelled = {entry.split for entry in entries if entry.boxes}  # a test set may come with no boxes
    train = [entry for entry in entries if entry.split not in _TEST]
    if train and (name := next((name for name in _TEST if name in labelled), None)):
        return train, [entry for entry in entries if entry.split == name]
    entries = [entry for entry in entries if entry.split in labelled]
    if not holdout:
        return entries, entries
    if len(entries) < 2:
        raise CaffeError(f"{quoted(folder)} has too few images to hold some out for testing", help="add more")
    # By a hash of the name, so that few images change sides when others are added.
    ranked = np.argsort([zlib.crc32(os.fsencode(entry.image.stem)) for entry in entries], stable=True)
    count = min(max(round(holdout * len(entries)), 1), len(entries) - 1)
    train, test = ([entries[index] for index in sorted(part)] for part in (ranked[count:], ranked[:count]))
    return train, test


class _Pictures:
    """Finds the image that an annotation belongs to: of those with its name, the nearest in the tree."""

    def __init__(self, pictures: Sequence[Path]) -> None:
        self.by_stem: dict[str, list[Path]] = {}
        for path in pictures:
            if not path.parent.name.startswith("Segmentation"):  # VOC's masks have their images' names
                self.by_stem.setdefault(path.stem, []).append(path)

    def of(self, annotation: Path, name: Path) -> Path:
        if name.stem not in self.by_stem:
            raise MissingData(f"there is no image {quoted(name.stem)}, which {quoted(annotation)} describes")
        words = {*annotation.parts, *name.parts, *re.findall("[a-z]+[0-9]*", annotation.stem)}
        return max(self.by_stem[name.stem], key=lambda path: len(words.intersection(path.parts)))


def _voc(folder: Path, files: list[Path], pictures: list[Path]) -> tuple[list[Entry], list[str]]:
    splits: dict[tuple[Path, str], str] = {}
    for name in (*_TRAIN, *_TEST[::-1]):  # later ones win, as val does over trainval
        for path in (path for path in files if path.parts[-3:] == ("ImageSets", "Main", f"{name}.txt")):
            splits |= {(path.parents[2], line): name for _, line in lines_of(path)}
    finder, entries = _Pictures(pictures), []
    for path in (path for path in files if path.suffix.lower() == ".xml"):
        boxes, size = read_voc(path)
        if boxes or path.stem in finder.by_stem:
            split = splits.get((path.parents[1], path.stem)) or _split_of(folder, path.parent)
            entries.append(Entry(finder.of(path, Path(path.name)), boxes, size, split))
    return entries, sorted({box.name for entry in entries for box in entry.boxes})


def _coco(folder: Path, files: list[Path], pictures: list[Path]) -> tuple[list[Entry], list[str]]:
    finder, entries, ids = _Pictures(pictures), list[Entry](), dict[str, Any]()
    candidates = [path for path in files if path.suffix.lower() == ".json"]
    for path in [path for path in candidates if path.name.startswith("instances")] or candidates:
        with parsing(path, "a COCO annotation file"):
            content = json.loads(read_text(path))
            if not (isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()):
                continue
            names = {each["id"]: str(each["name"]) for each in content["categories"]}
            boxes: dict[Any, list[Box]] = {}
            for each in content["annotations"]:
                boxes.setdefault(each["image_id"], []).append(coco_box(each, names[each["category_id"]]))
            ids |= {name: number for number, name in names.items()}
            for each in content["images"]:
                size = [finite(each.get(side) or 0) for side in ("height", "width")]
                image = finder.of(path, Path(each["file_name"].replace("\\", "/")))
                entries.append(
                    Entry(
                        image, boxes.get(each["id"], []), size if all(size) else None, _split_of(folder, path)
                    )
                )
    used = {box.name for entry in entries for box in entry.boxes}
    return entries, sorted(used, key=ids.__getitem__)


def _yolo(folder: Path, files: list[Path], pictures: list[Path]) -> tuple[list[Entry], list[str]]:
    """An image's text file is beside it, or in labels/ where the image is in images/. With none, it shows
    nothing.
    """
    known, rows = set(files), {}
    for image in pictures:
        parts = [
            "labels" if part in ("images", "JPEGImages") else part for part in image.relative_to(folder).parts
        ]
        places = (path.with_suffix(".txt") for path in (image, folder.joinpath(*parts)))
        rows[image] = next((read_rows(path) for path in places if path in known), [])
    count = 1 + max((label for found in rows.values() for label, _ in found), default=-1)
    names = _yolo_names(files) or [str(number) for number in range(count)]
    if len(names) < count:
        raise CaffeError(
            f"{quoted(folder)} has a box of class {count - 1}, but names only {len(names)} classes"
        )
    entries = []
    for image, found in rows.items():
        if any(max(values) > 1.5 for _, values in found):
            raise CaffeError(
                f"the boxes of {quoted(image)} are in pixels",
                help="YOLO's are a centre and a size, from 0 to 1",
            )
        boxes = [
            Box(names[label], (x - w / 2, y - h / 2, x + w / 2, y + h / 2)) for label, (x, y, w, h) in found
        ]
        entries.append(Entry(image, boxes, (1, 1), _split_of(folder, image.parent)))
    return entries, names


def _yolo_names(files: list[Path]) -> list[str]:
    """From classes.txt or a .names file, or from `names:` in a YAML file, as a list or by number."""
    for path in files:
        if path.name == "classes.txt" or path.suffix == ".names":
            return [line for _, line in lines_of(path)]
        if path.suffix in (".yaml", ".yml") and (
            found := re.search(r"^names:(.*(?:\n[ \t-].*|\n(?=\r?\n))*)", read_text(path), re.M)
        ):
            text = re.sub(r"\s#.*", "", found[1]).strip()
            items = text.strip("[]{}").split(",") if text[:1] in "[{" else text.splitlines()
            names = {}
            for place, item in enumerate(filter(None, map(str.strip, items))):
                number, name = re.findall(r"^(?:-|(\d{1,5}):)?\s*(.*)", item)[0]
                names[int(number or place)] = name.strip("'\"")
            return [names.get(number) or str(number) for number in range(max(names, default=-1) + 1)]
    return []
