"""Everything that `--data` takes, behind one interface."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import datums, images, tables
from minicaffe.data.databases import backend_of, open_database
from minicaffe.data.lists import ImageList
from minicaffe.data.prefetch import parallel_map
from minicaffe.errors import CaffeError, MissingData, quoted, shape_text
from minicaffe.formats.paths import reporting
from minicaffe.proto.caffe_pb2 import TEST, TRAIN

SAMPLE = Path(__file__).with_name("sample")
SAMPLE_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
LONGEST_SIDE = 64  # of image files, for a net that does not say what size it takes
_SPLITS: dict[int, Sequence[str]] = {
    TRAIN: ("train", "training"),
    TEST: ("val", "valid", "validation", "test", "testing"),
}
_KINDS = "give an npz or HDF5 file, an LMDB or LevelDB, an image list, or a folder of IDX files or of classes"


class Dataset(ABC):
    """Numbered items, with a column of values for each top."""

    names: Sequence[str] = ()  # of the classes
    holds_pixels = True  # the first column is images of bytes
    order: str | None = "BGR"  # of their channels; None if the data does not tell
    run = 1  # how many neighbours are best read together

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shapes(self) -> list[Shape]:
        """Each column's own shape of an item."""

    @abstractmethod
    def labels(self) -> np.ndarray:
        """The second column if it has one value an item; else nothing."""

    @abstractmethod
    def read(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Those items, of the first columns, in those shapes."""

    def pictures(self, numbers: list[int], then: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """What `then` makes of each of those items' images, which it gets in their own sizes."""
        return parallel_map(then, list(self.read(np.array(numbers), self.shapes[:1])[0]))

    @abstractmethod
    def read_rest(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """The columns after the first, in those shapes."""

    def name_of(self, number: int) -> str:
        """By which a user can find an item."""
        return str(number)

    def origin(self) -> dict[str, Any]:
        """How an image file would have become one of these items: fields of `Preprocessing`."""
        return {}


def spread(count: int) -> range:
    """A few numbers from all over `range(count)`."""
    return range(0, count, -(-count // 16))


def common_size(some: Iterable[np.ndarray]) -> Shape | None:
    sizes = {image.shape[1:] for image in some}
    return sizes.pop() if len(sizes) == 1 else None


def open_dataset(path: Path, phase: int, tops: Sequence[str], names: Sequence[str] = ()) -> Dataset:
    """What `path` holds for `phase`. `names`, if given, says which number each class folder has."""
    if not path.exists():
        raise MissingData(f"cannot find the data {quoted(path)}")
    with reporting("read", path):
        if path.is_dir():
            return _open_folder(path, phase, names)
        with open(path, "rb") as file:
            start = file.read(1024)
    if start.startswith(b"PK\x03\x04"):
        return Arrays(_named(tables.npz_tables(path), tops, path))
    if tables.HDF5_MAGIC in (start[:8], start[512:520]):  # MATLAB puts a header of its own first
        return Arrays(_named(tables.hdf5_tables(path), tops, path))
    is_binary = b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff"))
    if is_binary and path.suffix.lower() not in images.FORMATS:  # which ImageList explains
        raise CaffeError(f"{quoted(path)} is not a kind of data that can be fed", help=_KINDS)
    return Listed(ImageList(path))


def has_test_split(path: Path) -> bool:
    """Whether `path` holds separate items for TRAIN and TEST."""
    return path.is_dir() and (len(_idx_files(path)) == 2 or len(_split_folders(path)) == 2)


def _open_folder(path: Path, phase: int, names: Sequence[str]) -> Dataset:
    if backend_of(path):
        return Records(path)
    if found := _idx_files(path):
        return open_idx(*(found.get(phase) or next(iter(found.values()))))
    if splits := _split_folders(path):
        if not names and not backend_of(splits[TRAIN]):
            names = _class_names(splits[TRAIN])
        return _open_folder(splits.get(phase, splits[TRAIN]), phase, names)
    return Folders(path, names or _class_names(path))


def open_idx(image_file: Path, label_file: Path) -> Arrays:
    pixels = tables.idx_table(image_file)
    if len(pixels.shape) == 3:
        pixels.shape = (pixels.shape[0], 1, *pixels.shape[1:])
    dataset = Arrays([pixels, tables.idx_table(label_file)], resizable=pixels.dtype == np.uint8)
    dataset.names = SAMPLE_CLASSES if image_file.parent == SAMPLE else ()
    return dataset


def _idx_files(folder: Path) -> dict[int, tuple[Path, Path]]:
    """The image and label files of each phase."""
    files = {}
    for file in sorted(folder.glob("[!.]*idx[0-9]*"), reverse=True):  # the unpacked file wins over its .gz
        if file.is_file() and file.suffix not in images.FORMATS:
            files[re.sub(r"[-._]?idx\d.*", "", file.name)] = file
    found: dict[int, tuple[Path, Path]] = {}
    for stem, file in files.items():
        if "images" in stem:
            phase = TEST if re.search("t10k|test", stem) else TRAIN
            if stem.replace("images", "labels") not in files:
                raise MissingData(f"there is no IDX file of labels beside {quoted(file)}")
            if phase in found:
                message = f"{quoted(file)} and {quoted(found[phase][0].name)} are different sets of images"
                raise CaffeError(message, help="keep one data set in a folder")
            found[phase] = file, files[stem.replace("images", "labels")]
    return found


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not images.is_hidden(path.name) and path.is_dir())


def _split_folders(folder: Path) -> dict[int, Path]:
    """The folders of each phase, if `folder` has "train" and others of that sort in place of classes."""
    found = {path.name.lower(): path for path in _subfolders(folder)}
    if not set(found) <= {*_SPLITS[TRAIN], *_SPLITS[TEST]}:
        return {}
    splits = {phase: found[name] for phase, names in _SPLITS.items() for name in names[::-1] if name in found}
    return splits if TRAIN in splits else {}


def _class_names(folder: Path) -> list[str]:
    """Sorted, and if all are numbers then as numbers."""
    names = [path.name for path in _subfolders(folder)]
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


def _named(found: dict[str, tables.Table], tops: Sequence[str], path: Path) -> list[tables.Table]:
    """The array of each top. If just one has none, it takes the array that is left over, or "data"."""
    missing = [top for top in tops if top not in found]
    spare = [name for name in found if name not in tops]
    if missing == [tops[0]] and "data" in spare:
        spare = ["data"]
    if len(missing) == len(spare) == 1:
        found = found | {missing[0]: found[spare[0]]}
    elif missing:
        cure = f"name each array for the blob that it feeds; it has {', '.join(map(quoted, found)) or 'none'}"
        raise CaffeError(f"{quoted(path)} has no array {quoted(missing[0])}", help=cure)
    return [found[top] for top in tops]


def reshaped(batch: np.ndarray, shape: Shape, what: object) -> np.ndarray:
    """A batch of arrays whose items have `shape`. Axes may be merged or split, or channels brought first."""
    own = batch.shape[1:]
    if own != shape and len(own) == 3 and own[2] in (1, 3, 4) and (own[2], *own[:2]) == shape:
        return batch.transpose(0, 3, 1, 2)
    long_axes = [[size for size in each if size > 1] for each in (own, shape)]
    permuted = len(long_axes[0]) == len(long_axes[1]) and long_axes[0] != long_axes[1]
    if permuted or math.prod(own) != math.prod(shape):
        message = f"{what} has items of {shape_text(own)}, but the net takes {shape_text(shape)}"
        raise CaffeError(message, help="change the net's input shape, or the data")
    return batch.reshape(len(batch), *shape)


class Arrays(Dataset):
    order = None

    def __init__(self, columns: list[tables.Table], resizable: bool = False) -> None:
        self.columns, self.resizable = columns, resizable
        self.count = tables.equal_rows(columns)

    def __len__(self) -> int:
        return self.count

    @cached_property
    def holds_pixels(self) -> bool:  # type: ignore[override]
        """Bytes that are neither a flat list of features nor mere flags."""
        first = self.columns[0]
        if self.resizable or first.dtype != np.uint8 or len(first.shape) < 3:
            return self.resizable
        return bool(first.take(np.arange(min(self.count, 32))).max() > 1)

    @property
    def shapes(self) -> list[Shape]:
        first, *others = (column.shape[1:] for column in self.columns)
        if self.holds_pixels and len(first) == 2:
            first = (1, *first)
        elif self.holds_pixels and len(first) == 3 and first[2] in (1, 3, 4) and first[0] > 4:
            first = (first[2], *first[:2])
        return [first, *others]

    def labels(self) -> np.ndarray:
        if len(self.columns) < 2 or math.prod(self.columns[1].shape) != self.count:
            return np.empty(0)
        return self.columns[1].take(np.arange(self.count)).ravel()

    def origin(self) -> dict[str, Any]:
        shape = self.shapes[0]
        if not self.holds_pixels or len(shape) != 3 or shape[0] not in (1, 3):
            return {"trained_on": "numbers"}
        return {"channels": shape[0], "size": shape[1:], "order": None}

    def read(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        batches = [column.take(numbers) for column in self.columns[: len(shapes)]]
        if self.resizable and batches[0].ndim == 4:
            batches[0] = images.fit(batches[0], shapes[0])
        return [reshaped(*each) for each in zip(batches, shapes, self.columns)]

    def read_rest(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [
            reshaped(column.take(numbers), shape, column) for column, shape in zip(self.columns[1:], shapes)
        ]


class Labelled(Dataset):
    """A store whose items come with one label each."""

    @abstractmethod
    def _read(self, numbers: list[int], shape: Shape) -> tuple[np.ndarray, np.ndarray]: ...

    def read(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        items, labels = self._read(numbers.tolist(), shapes[0])
        return [items, *(reshaped(labels, shape, "the label") for shape in shapes[1:])]

    @cached_property
    def _all_labels(self) -> np.ndarray:
        return self.labels()

    def read_rest(self, numbers: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return [reshaped(self._all_labels[numbers], shape, "the label") for shape in shapes]


class Records(Labelled):
    def __init__(self, path: Path, channels: int | None = None) -> None:
        self.database, self.channels = open_database(path), channels
        self.first_key, record = self.database.first()
        self.first = datums.unpack([record], channels)[0][0]
        self.holds_pixels = self.first.dtype == np.uint8
        self.run = self.database.run_length
        # BGR is Caffe's rule, and its CIFAR converter, known by its keys, is the exception.
        self.order = "RGB" if self.first.shape == (3, 32, 32) and self.first_key == b"00000" else "BGR"

    def __len__(self) -> int:
        return len(self.database)

    @property
    def shapes(self) -> list[Shape]:
        return [self.first.shape, ()]

    def labels(self) -> np.ndarray:
        return np.fromiter(
            (d.label for chunk in self.database.chunks() for d in datums.parse(chunk)), np.int32
        )

    def origin(self) -> dict[str, Any]:
        channels = len(self.first)
        if not self.holds_pixels or channels not in (1, 3, 4):
            return {"trained_on": "numbers"}
        size = common_size(datums.unpack(self.database.read_on(0, 16), self.channels)[0])
        return {"channels": None if channels == 4 else channels, "size": size, "order": self.order}

    def pictures(self, numbers: list[int], then: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return parallel_map(then, list(datums.unpack(self.database.pick(numbers))[0]))

    def _read(self, numbers: list[int], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        def fitted(batch: np.ndarray) -> np.ndarray:
            return (
                images.fit(batch, shape)
                if batch.dtype == np.uint8
                else reshaped(batch, shape, "the database")
            )

        items, labels = datums.unpack(self.database.pick(numbers))
        if isinstance(items, np.ndarray):
            return fitted(items), labels
        return np.concatenate(parallel_map(lambda item: fitted(item[None]), items)), labels


class ImageFiles(Labelled):
    _labels: np.ndarray

    @abstractmethod
    def load(self, number: int) -> np.ndarray: ...

    @abstractmethod
    def load_stack(self, numbers: list[int]) -> np.ndarray | None: ...

    def __len__(self) -> int:
        return len(self._labels)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The first image's size, shrunk if it is large; grey if a spread of the images all are."""
        height, width = self.load(0).shape[1:]
        shrink = min(1, LONGEST_SIDE / max(height, width))
        some = map(self.load, spread(len(self)))
        channels = 1 if all((image == image[0]).all() for image in some) else 3
        return [(channels, math.ceil(height * shrink), math.ceil(width * shrink)), ()]

    def labels(self) -> np.ndarray:
        return self._labels

    def pictures(self, numbers: list[int], then: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return parallel_map(lambda number: then(self.load(number)), numbers)

    def _read(self, numbers: list[int], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        if (stack := self.load_stack(numbers)) is not None:
            return images.fit(stack, shape), self._labels[numbers]
        items = parallel_map(lambda number: images.fit(self.load(number), shape), numbers)
        return np.stack(items), self._labels[numbers]


class Listed(ImageFiles):
    def __init__(self, listing: ImageList) -> None:
        if not listing.labelled:
            raise CaffeError(f"{quoted(listing.path)} is not a list of images with their labels", help=_KINDS)
        self.listing = listing
        self._labels = np.array([entry.label for entry in listing.entries])

    def load(self, number: int) -> np.ndarray:
        return self.listing.load(self.listing.entries[number], 3)

    def load_stack(self, numbers: list[int]) -> np.ndarray | None:
        return self.listing.load_stack([self.listing.entries[number] for number in numbers], 3)

    def name_of(self, number: int) -> str:
        return self.listing.entries[number].name


class Folders(ImageFiles):
    """One subfolder of images for each class."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.names = names
        self.files: list[str] = []
        labels = []
        for subfolder in _subfolders(folder.absolute()):
            if subfolder.name not in names:
                message = (
                    f"the class {quoted(subfolder.name)} of {quoted(folder)} is not in the training data"
                )
                raise CaffeError(message, help=f"the classes are {', '.join(map(quoted, names))}")
            found = images.images_under(subfolder)
            self.files += found
            labels += [names.index(subfolder.name)] * len(found)
        if not self.files:
            raise CaffeError(f"{quoted(folder)} has no subfolders with images in them", help=_KINDS)
        self._labels = np.array(labels)

    def load(self, number: int) -> np.ndarray:
        return images.load(Path(self.files[number]))

    def load_stack(self, numbers: list[int]) -> np.ndarray | None:
        return images.load_stack([self.files[number] for number in numbers], [Path()])

    def name_of(self, number: int) -> str:
        return self.files[number]
