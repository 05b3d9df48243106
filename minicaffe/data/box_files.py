"""The boxes that go with an image: in SSD's records, in annotation files, and the maps of their class names.

Objects are rows of (class, instance, x0, y0, x1, y1, difficult), with corners as fractions of the image.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from minicaffe.data import datums
from minicaffe.data.lists import lines_of
from minicaffe.errors import CaffeError, Position, did_you_mean, printable, quoted
from minicaffe.formats.paths import read_text, reporting
from minicaffe.proto.caffe_pb2 import AnnotatedDatum, Datum, LabelMap, NormalizedBBox


class Box(NamedTuple):
    name: str  # of its class
    corners: Sequence[float]  # x0, y0, x1, y1
    difficult: bool = False


def objects_of(boxes: Iterable[Box], labels: Mapping[str, int], size: Sequence[float] = (1, 1)) -> np.ndarray:
    """From boxes in the pixels of an image of this height and width; grouped by class, as in records."""
    groups: dict[int, list[Box]] = {}
    for box in boxes:
        if box.name not in labels:
            raise CaffeError(
                f"the class {quoted(box.name)} is not in the label map", help=did_you_mean(box.name, labels)
            )
        groups.setdefault(labels[box.name], []).append(box)
    rows = [
        (label, index, *box.corners, box.difficult)
        for label, group in groups.items()
        for index, box in enumerate(group)
    ]
    height, width = size
    return np.array(rows, float).reshape(-1, 7) / (1, 1, width, height, width, height, 1)


def record(datum: Datum, objects: np.ndarray) -> AnnotatedDatum:
    result = AnnotatedDatum(datum=datum, type=AnnotatedDatum.BBOX)
    for label, instance, x0, y0, x1, y1, difficult in objects.tolist():
        if not instance:
            group = result.annotation_group.add(group_label=int(label))
        corners = NormalizedBBox(xmin=x0, ymin=y0, xmax=x1, ymax=y1, difficult=bool(difficult))
        group.annotation.add(instance_id=int(instance), bbox=corners)
    return result


def unpack(content: bytes, channels: int | None) -> tuple[np.ndarray, np.ndarray]:
    """A record's image and objects."""
    try:
        found = AnnotatedDatum.FromString(content)
    except DecodeError:
        found = AnnotatedDatum()
    if not (found.datum.data and (found.HasField("type") or found.annotation_group)):
        cure = "minicaffe convert-annoset --anno-type detection makes such a database"
        raise CaffeError(
            "a record of the database is not an AnnotatedDatum with an image and boxes", help=cure
        )
    rows = [
        (group.group_label, each.instance_id, (b := each.bbox).xmin, b.ymin, b.xmax, b.ymax, b.difficult)
        for group in found.annotation_group
        for each in group.annotation
    ]
    return datums.to_array(found.datum, channels), np.array(rows, float).reshape(-1, 7)


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a malformed file makes its reader raise into one message."""
    try:
        with reporting("read", path):
            yield
    except (
        ElementTree.ParseError,
        text_format.ParseError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else printable(str(error))
        raise CaffeError(f"{quoted(path)} is not {kind}: {cause}") from None


def _number(parent: ElementTree.Element, tag: str) -> float:
    if (text := parent.findtext(tag)) is None:
        raise KeyError(tag)
    return finite(text)


def finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not a finite number")
    return number


def read_voc(path: Path) -> tuple[list[Box], Sequence[float] | None]:
    """An XML file's boxes, and the image's height and width if it states them."""
    with parsing(path, "a Pascal VOC annotation"):
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        size = [float(root.findtext(f"size/{side}") or 0) for side in ("height", "width")]
        boxes = [
            Box(
                (each.findtext("name") or "").strip(),
                [_number(each, f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax")],
                (each.findtext("difficult") or "").strip() == "1",
            )
            for each in root.findall("object")
        ]
    return boxes, size if min(size) > 0 else None


def coco_box(entry: Mapping[str, Any], name: str) -> Box:
    x, y, width, height = map(finite, entry["bbox"])
    return Box(name, (x, y, x + width, y + height), bool(entry.get("iscrowd")))


def read_json(path: Path) -> tuple[list[Box], Sequence[float] | None]:
    """Likewise, for the one image's part of COCO that SSD's split_annotation.py writes."""
    with parsing(path, "one image's COCO annotation"):
        content = json.loads(read_text(path))
        size = [float(content.get("image", {}).get(side, 0)) for side in ("height", "width")]
        boxes = [coco_box(each, str(each["category_id"])) for each in content.get("annotation", ())]
    return boxes, size if min(size) > 0 else None


def read_rows(path: Path) -> list[tuple[int, list[float]]]:
    """A text file with a class and four numbers on each line."""
    rows = []
    for number, line in lines_of(path):
        try:
            label, *values = map(finite, line.split())
        except ValueError:
            values = []
        if len(values) != 4 or label != int(label) or label < 0:
            position = Position(printable(str(path)), number, 1, len(line), line)
            raise CaffeError("a line must have a class number and four more numbers", position=position)
        rows.append((int(label), values))
    return rows


def read_label_map(path: Path, unique: bool = False) -> dict[str, int]:
    with parsing(path, "a label map"):
        items = text_format.Parse(read_text(path), LabelMap()).item
    for name, count in Counter(item.name for item in items).items():
        if unique and count > 1:
            raise CaffeError(f"{quoted(path)} has the name {quoted(name)} {count} times")
    return {item.name: item.label for item in items}
