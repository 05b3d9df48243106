"""Making SSD's databases and label maps."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import box_files, images
from minicaffe.data.converters import image_datum
from minicaffe.data.listing import Listing
from minicaffe.data.lists import lines_of
from minicaffe.data.order import Order
from minicaffe.data.prefetch import parallel_map
from minicaffe.errors import CaffeError, Position, printable, shape_text
from minicaffe.proto.caffe_pb2 import AnnotatedDatum, LabelMap

_GROUP = 64  # items handled at once


@dataclass
class AnnotatedSet:
    """The listed images and their boxes as records. Images that cannot be read are left out, and noted."""

    listing: Listing
    label_type: str
    labels: Mapping[str, int]
    channels: int = 3
    size: Shape | None = None
    sides: tuple[int, int] = (0, 0)  # the least for the shorter side, and the most for the longer
    shuffle: bool = False
    check_size: bool = False
    encoded: bool = False
    suffix: str = ""  # of the format to encode in, if not each file's own
    failures: list[CaffeError] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[str, AnnotatedDatum]]:
        order, first = (
            Order(len(self.listing), self.shuffle, seed=0).take(0, len(self.listing)).tolist(),
            None,
        )
        for start in range(0, len(order), _GROUP):
            group = order[start : start + _GROUP]
            for number, (index, made) in enumerate(zip(group, parallel_map(self._attempt, group)), start):
                if isinstance(made, CaffeError):
                    self.failures.append(made)
                    continue
                size = made.datum.height, made.datum.width
                first = first or size
                if self.check_size and size != first:
                    message = f"this image is {shape_text(size)}, but the first is {shape_text(first)}"
                    raise self.listing.error(index, message)
                yield f"{number:08d}_{self.listing.rows[index][0]}", made
        if first is None:  # the root is wrong, most likely
            raise self.failures[0]

    def _new_size(self, size: Shape) -> Shape | None:
        least, most = self.sides
        if least <= 0 >= most:
            return self.size
        factor = max(least / min(size), 1)
        factor = most / max(size) if 0 < most < int(factor * max(size)) else factor
        return None if factor == 1 else tuple(max(round(side * factor), 1) for side in size)

    def _attempt(self, index: int) -> AnnotatedDatum | CaffeError:
        try:
            file = self.listing.file(index)
            pixels = images.load(file, self.channels)
        except CaffeError as error:
            return self.listing.error(index, error.message)
        objects, size = self._objects(index, pixels.shape[1:]), self._new_size(pixels.shape[1:])
        pixels = images.resize(pixels, *size) if size else pixels
        datum = image_datum(file, pixels, -1, self.encoded, self.suffix, is_resized=bool(size))
        datum.channels, datum.height, datum.width = pixels.shape
        return box_files.record(datum, objects)

    def _objects(self, index: int, size: Shape) -> np.ndarray:
        path = self.listing.file(index, 1)
        if self.label_type == "txt":
            rows = box_files.read_rows(path)
            numbers = {str(label): label for label, _ in rows}
            return box_files.objects_of(
                (box_files.Box(str(label), corners) for label, corners in rows), numbers, size
            )
        boxes, stated = (box_files.read_voc if self.label_type == "xml" else box_files.read_json)(path)
        try:
            return box_files.objects_of(boxes, self.labels, stated or size)
        except CaffeError as error:
            error.position = self.listing.error(index, "").position
            raise


def label_map(path: Path, with_background: bool, delimiters: str) -> LabelMap:
    result = LabelMap()
    if with_background:
        result.item.add(name="none_of_the_above", label=0, display_name="background")
    widths = set()
    for number, line in lines_of(path):
        fields = [part.strip() for part in re.split(f"[{re.escape(delimiters or ' ')}]+", line, maxsplit=2)]
        widths.add(len(fields))
        if len(widths) > 1 or (fields[1:] and not re.fullmatch(r"-?\d{1,9}", fields[1])):
            position, cure = (
                Position(printable(str(path)), number, 1, len(line), line),
                "for names with spaces, use --delimiter ,",
            )
            raise CaffeError(
                "all lines must have a name; or a name and a number; or those and a name to show",
                position=position,
                help=cure,
            )
        label = int(fields[1]) if fields[1:] else len(result.item)
        result.item.add(name=fields[0], label=label, display_name=fields[2] if fields[2:] else fields[0])
    return result
