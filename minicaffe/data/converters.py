"""The records that the conversion tools write, and a database's mean image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import datums, images
from minicaffe.data.datasets import Arrays
from minicaffe.data.lists import Entry, ImageList
from minicaffe.data.order import Order
from minicaffe.data.prefetch import parallel_map
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.paths import reporting
from minicaffe.proto.caffe_pb2 import Datum

Record = tuple[str, Datum]

CIFAR_ITEM = (3, 32, 32)
CIFAR_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_GROUP = 64  # items handled at once


@dataclass
class ImageSet:
    """The listed images as records. Those that cannot be read are left out, and noted in `failures`."""

    listing: ImageList
    channels: int = 3
    size: Shape | None = None
    shuffle: bool = False
    check_size: bool = False
    encoded: bool = False
    suffix: str = ""  # of the format to encode in, if not each file's own
    failures: list[CaffeError] = field(default_factory=list)

    def __iter__(self) -> Iterator[Record]:
        count, first = len(self.listing), None
        order = Order(count, self.shuffle, seed=0)
        for start in range(0, count, _GROUP):
            entries = [
                self.listing.entries[i] for i in order.take(start, min(_GROUP, count - start)).tolist()
            ]
            for number, (entry, made) in enumerate(zip(entries, self._attempts(entries)), start):
                if isinstance(made, CaffeError):
                    self.failures.append(made)
                    continue
                datum, shape = made
                first = first or shape
                if self.check_size and shape != first:
                    message = f"this image is {shape_text(shape)}, but the first is {shape_text(first)}"
                    cure = "give --resize-height and --resize-width"
                    raise CaffeError(message, position=self.listing.position(entry), help=cure)
                yield f"{number:08d}_{entry.name}", datum
        if first is None:  # the root is wrong, most likely, and an empty database would be in the way
            raise self.failures[0]

    def _attempts(self, entries: list[Entry]) -> Sequence[tuple[Datum, Shape] | CaffeError]:
        stack = None if self.encoded else self.listing.load_stack(entries, self.channels)
        if stack is None:
            return parallel_map(self._attempt, entries)
        stack = images.resize(stack, *self.size) if self.size else stack
        (channels, height, width), size, content = (shape := stack.shape[1:]), stack[0].size, stack.tobytes()
        blank, made = (
            Datum(channels=channels, height=height, width=width, encoded=False).SerializeToString(),
            [],
        )
        for start, entry in zip(range(0, len(content), size), entries):
            datum = Datum.FromString(blank)  # which is much quicker than naming the fields
            datum.data, datum.label = content[start : start + size], entry.label
            made.append((datum, shape))
        return made

    def _attempt(self, entry: Entry) -> tuple[Datum, Shape] | CaffeError:
        try:
            pixels = self.listing.load(entry, self.channels)
        except CaffeError as error:
            return error.with_traceback(None)
        pixels = images.resize(pixels, *self.size) if self.size else pixels
        file = self.listing.file(entry)
        return image_datum(
            file, pixels, entry.label, self.encoded, self.suffix, bool(self.size)
        ), pixels.shape


def image_datum(
    file: Path, pixels: np.ndarray, label: int, encoded: bool, suffix: str, is_resized: bool
) -> Datum:
    """A record of the `pixels` that came from `file`. If `encoded`, it holds the file itself where that will
    do.
    """
    if not encoded:
        datum = datums.from_array(pixels, label)
        datum.encoded = False  # Caffe's tool writes this out
        return datum
    own = file.suffix.lower()
    suffix = suffix or (own if own in images.FORMATS else ".png")
    content = file.read_bytes()
    changed = is_resized or images.FORMATS[suffix] != images.FORMATS.get(own)
    if changed or (len(pixels) == 1 and len(images.decode(content, None)) > 1):
        content = images.encode(pixels, suffix)
    return Datum(data=content, label=label, encoded=True)


def _item_shape(dataset: Arrays) -> Shape:
    item, label = (column.shape[1:] for column in dataset.columns)
    if len(item) != 3 or label:
        cure = "give the file of images first, then the file of labels"
        raise CaffeError(
            f"{quoted(dataset.columns[0].path)} and its partner are not images and labels", help=cure
        )
    return item


def idx_records(dataset: Arrays) -> Iterator[Record]:
    item = _item_shape(dataset)
    for start in range(0, len(dataset), _GROUP):
        numbers = np.arange(start, min(start + _GROUP, len(dataset)))
        for number, pixels, value in zip(numbers, *dataset.read(numbers, [item, ()])):
            yield f"{number:08d}", datums.from_array(pixels, int(value))


def idx_pair_records(dataset: Arrays) -> Iterator[Record]:
    """As many random pairs as there are images, each labelled with whether its two are of one class."""
    item, random = _item_shape(dataset), np.random.default_rng(0)
    for start in range(0, len(dataset), _GROUP):
        count = min(_GROUP, len(dataset) - start)
        pixels, labels = dataset.read(random.integers(len(dataset), size=2 * count), [item, ()])
        pairs = np.reshape(pixels, (count, -1, *item[1:]))
        for number, (pair, alike) in enumerate(zip(pairs, labels[::2] == labels[1::2]), start):
            yield f"{number:08d}", datums.from_array(pair, int(alike))


def cifar_rows(folder: Path, split: str) -> np.ndarray:
    """One split of CIFAR-10's binary version: each row is a label, then planes of red, green and blue."""
    parts = []
    for path in (folder / name for name in CIFAR_FILES[split]):
        with reporting("read", path):
            content = np.fromfile(path, np.uint8)
        if not content.size or content.size % 3073:
            cure = "download the binary version, cifar-10-binary.tar.gz"
            raise CaffeError(f"{quoted(path)} is cut short, or is not a CIFAR-10 batch", help=cure)
        parts.append(content.reshape(-1, 3073))
    return np.concatenate(parts)


def cifar_records(rows: np.ndarray) -> Iterator[Record]:
    for number, row in enumerate(rows):
        yield f"{number:05d}", datums.from_array(row[1:].reshape(CIFAR_ITEM), int(row[0]))


def mean_image(chunks: Iterable[list[bytes]]) -> tuple[np.ndarray, int]:
    """The mean, and the number of records. Large images are first added in 16 bits, which is quicker."""
    total, count, singles = None, 0, 0
    for records in chunks:
        items, _ = datums.unpack(records)
        for batch in [items] if isinstance(items, np.ndarray) else [item[None] for item in items]:
            if total is None:
                total, recent = np.zeros(batch.shape[1:]), np.zeros(batch.shape[1:], np.uint16)
            if batch.shape[1:] != total.shape:
                sizes = " and ".join(map(shape_text, (total.shape, batch.shape[1:])))
                message = f"records 0 and {count} differ in size: {sizes}"
                raise CaffeError(message, help="convert the images with --resize-height and --resize-width")
            if batch.dtype != np.uint8:
                total += batch.sum(0, float)
            elif len(batch) > 1:
                total += batch.sum(0, np.min_scalar_type(255 * len(batch)))
            else:
                recent += batch[0]
                if (singles := singles + 1) % 256 == 0:  # before it can overflow
                    total += recent
                    recent.fill(0)
            count += len(batch)
    assert total is not None  # an empty database is refused when it is read
    return ((total + recent) / count).astype(np.float32), count
