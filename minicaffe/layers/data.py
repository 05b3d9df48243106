"""The layers that read and transform images: Data, ImageData and WindowData."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from minicaffe import ranks
from minicaffe.backends import devices
from minicaffe.backends.ops import Shape
from minicaffe.data import datums, framing, images, windows
from minicaffe.data.databases import Database, open_database
from minicaffe.data.datasets import Records, common_size, spread
from minicaffe.data.lists import ImageList, locate
from minicaffe.data.order import AUGMENT, BATCH, SKIP, Order, generator
from minicaffe.data.prefetch import Prefetcher, parallel_map
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.transform import Items, Transform
from minicaffe.errors import CaffeError
from minicaffe.formats.paths import resolve
from minicaffe.layers.base import Layer, Run, Source
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TEST, TRAIN


class Stored(Source):
    """A source that reads batches from files, ahead of their use."""

    param_name: ClassVar[str]  # its own message, which has `source` and `batch_size`
    seeded = True

    def setup(self) -> None:
        self.param: Any = getattr(self.spec, self.param_name)
        self.batch_size: int = self.param.batch_size
        if not self.batch_size:
            raise self.error(f"{self.param_name}.batch_size", "batch_size must be at least 1")
        self.prefetcher: Prefetcher[list[np.ndarray]] = Prefetcher()
        # Several solvers that train side by side take the items in turn.
        self.rank, self.ranks = (ranks.solver_rank(), ranks.solver_count()) if self.phase == TRAIN else (0, 1)
        if self.rank >= self.ranks:
            raise self.error("", f"the solver rank is {self.rank}, but the solver count is only {self.ranks}")

    def item_shapes(self) -> list[Shape]:
        """The shape of one item of each top, or of more tops than there are."""
        raise NotImplementedError

    def batch(self, number: int) -> list[np.ndarray]:
        raise NotImplementedError

    def preprocessing(self) -> Preprocessing:
        """What must be done to a new image for it to match this layer's first top in TEST."""
        return Preprocessing(trained_on="numbers")

    def own_number(self, number: int) -> int:
        """For random draws: the same for no two ranks."""
        return number * self.ranks + self.rank

    def share(self, order: Order, start: int, number: int) -> np.ndarray:
        """This rank's items of batch `number`, in a sequence that begins at `start`."""
        span = self.batch_size * self.ranks
        return order.take(start + number * span, span)[self.rank :: self.ranks]

    def source(self) -> Path:
        if not self.param.source:
            raise self.error(self.param_name, f"{self.param_name} has no source")
        return resolve(self.param.source, self.context.folder)

    def shapes(self, *_: Shape) -> list[Shape]:
        return self._shapes

    @cached_property
    def _shapes(self) -> list[Shape]:
        with self._blaming_source():
            return [(self.batch_size, *item) for item in self.item_shapes()[: len(self.spec.top)]]

    def forward(self, run: Run) -> tuple[list[np.ndarray], None]:
        with self._blaming_source():
            return self.prefetcher.get(run.count, self.batch)[: len(self.spec.top)], None

    @contextmanager
    def _blaming_source(self) -> Iterator[None]:
        try:
            yield
        except CaffeError as error:
            error.field = error.field or (self.param_name, "source")
            raise


class FromList(Stored):
    """Reads the lines of a list in turn, or with `shuffle` in a new order in each epoch."""

    listing: Any

    @cached_property
    def order(self) -> Order:
        return Order(len(self.listing), self.param.shuffle, self.context.seed)

    def item_count(self) -> int:
        return len(self.listing)

    @property
    def has_random_order(self) -> bool:
        return bool(self.param.shuffle or self.param.rand_skip > 1)

    @cached_property
    def skip(self) -> int:
        """How many items `rand_skip` leaves out at the start."""
        most = self.param.rand_skip
        return int(generator(self.context.seed, SKIP).integers(most)) if most else 0

    def new_size(self) -> Shape | None:
        size = self.param.new_height, self.param.new_width
        if any(size) != all(size):
            raise self.error(
                f"{self.param_name}.new_height", "give both new_height and new_width, or neither"
            )
        return size if all(size) else None


class Transformed(Stored):
    """A source that applies `transform_param` to its first top."""

    top_count = (1, 2)
    misplaced: ClassVar[tuple[str, ...]] = ("scale", "mean_file", "crop_size", "mirror")

    def setup(self) -> None:
        super().setup()
        wanted = self.spec.transform_param
        for name in self.misplaced:
            if self.param.HasField(name) and getattr(self.param, name) != getattr(wanted, name):
                message = f"{name} has no effect in {self.param_name}"
                raise self.error(f"{self.param_name}.{name}", message, "move it into transform_param { }")
        if wanted.mirror and self.phase == TEST:
            message = "mirror flips images at random in TEST too, so scores will vary"
            self.warn("transform_param.mirror", message, "set mirror only in the TRAIN layer")
        self.transform = Transform(wanted, self.phase == TRAIN, self.context.folder, self.context.seed)
        framing.check(wanted.augment_param)
        self.augmentation = (
            wanted.augment_param if self.phase == TRAIN and wanted.augment_param.ListFields() else None
        )

    def randoms(self, number: int) -> list[np.random.Generator]:
        """For augmenting each item of batch `number`."""
        if not self.augmentation:
            return []
        return generator(self.context.seed, AUGMENT, self.own_number(number)).spawn(self.batch_size)

    def augmented(self, items: Items, number: int) -> Items:
        if (param := self.augmentation) is None:
            return items
        pairs = list(zip(items, self.randoms(number)))
        return parallel_map(lambda pair: framing.augment(pair[0], pair[0].shape[1:], param, pair[1]), pairs)

    def transformed(self, items: Items, number: int) -> Any:
        """The first top of batch `number`. In GPU mode, bytes are left for the device to transform."""
        if self.swaps_channels:
            items = _swapped(items) if isinstance(items, np.ndarray) else list(map(_swapped, items))
        return (self.transform.packed if devices.choice.gpu else self.transform)(
            items, self.own_number(number)
        )

    def stored_order(self) -> str | None:
        """Of the channels, as they are read. None if the data does not tell."""
        return "BGR"

    @cached_property
    def swaps_channels(self) -> bool:
        wanted = self.spec.transform_param
        return wanted.HasField("rgb") and self.stored_order() == ("BGR" if wanted.rgb else "RGB")

    def _steps(self, **steps: Any) -> Preprocessing:
        crop = self.spec.transform_param.crop_size or self.transform.crop or 0
        own = {"crop": crop, "mean": self.transform.mean, "scale": float(self.transform.scale)}
        if std := self.spec.transform_param.std_value:
            steps["std"] = np.array(std, np.float32)
        if self.spec.transform_param.HasField("rgb"):
            steps["order"] = "RGB" if self.spec.transform_param.rgb else "BGR"
        return Preprocessing(**{"trained_on": "pixels", **own, **steps})


def _swapped(pixels: np.ndarray) -> np.ndarray:
    """With red and blue exchanged."""
    return pixels[..., ::-1, :, :] if pixels.shape[-3:-2] == (3,) else pixels


def preprocessing_of(layers: Iterable[Layer], blob: str) -> Preprocessing:
    """Of the layer that gives `blob`. Only a layer that transforms images can tell anything."""
    for layer in layers:
        if isinstance(layer, Stored) and layer.spec.top[0] == blob:
            return layer.preprocessing()
    return Preprocessing(trained_on="numbers")


@register("Data")
class Data(Transformed):
    """Datums and their labels from an LMDB or LevelDB database, in key order, round and round."""

    param_name = "data_param"

    def setup(self) -> None:
        super().setup()
        if self.param.rand_skip:
            self.warn("data_param.rand_skip", "rand_skip has no effect in a Data layer")
        if self.param.force_encoded_color:
            cure = "use transform_param { force_color: true }"
            self.warn("data_param.force_encoded_color", "force_encoded_color has no effect", cure)

    @cached_property
    def database(self) -> Database:
        return open_database(self.source())

    def item_count(self) -> int:
        return len(self.database)

    def item_shapes(self) -> list[Shape]:
        items, _ = datums.unpack([self.database.first()[1]], self.transform.decoded_channels)
        return [self.transform.shape(items[0].shape), ()]

    def stored_order(self) -> str | None:
        return Records(self.source(), self.transform.decoded_channels).order

    def preprocessing(self) -> Preprocessing:
        return self._steps(**Records(self.source(), self.transform.decoded_channels).origin())

    def batch(self, number: int) -> list[np.ndarray]:
        span = self.batch_size * self.ranks
        records = self.database.read_on(number * span, span)[self.rank :: self.ranks]
        items, labels = datums.unpack(records, self.transform.decoded_channels)
        return [self.transformed(self.augmented(items, number), number), labels]


@register("ImageData")
class ImageData(FromList, Transformed):
    """Image files and their labels, from a list with a path and a number on each line."""

    param_name = "image_data_param"

    def setup(self) -> None:
        super().setup()
        self.channels = 3 if self.param.is_color else 1
        self.size = self.new_size()

    @cached_property
    def listing(self) -> ImageList:
        return ImageList(self.source(), self.param.root_folder, self.context.folder)

    def load(self, index: int) -> np.ndarray:
        return self._resized(self.listing.load(self.listing.entries[index], self.channels))

    def _resized(self, pixels: np.ndarray) -> np.ndarray:
        return images.resize(pixels, *self.size) if self.size else pixels

    def item_shapes(self) -> list[Shape]:
        channels, *size = self.listing.load(self.listing.entries[0], self.channels).shape
        return [self.transform.shape((channels, *(self.size or size))), ()]

    def preprocessing(self) -> Preprocessing:
        size = common_size(self.load(index) for index in spread(len(self.listing)))
        return self._steps(channels=self.channels, size=size)

    def batch(self, number: int) -> list[np.ndarray]:
        chosen = self.share(self.order, self.skip, number).tolist()
        entries = [self.listing.entries[index] for index in chosen]
        labels = np.array([entry.label for entry in entries], np.float32)
        stack = self.listing.load_stack(entries, self.channels)
        items = parallel_map(self.load, chosen) if stack is None else self._resized(stack)
        return [self.transformed(self.augmented(items, number), number), labels]


@register("WindowData")
class WindowData(Transformed):
    """Random boxes of a window file, warped to `crop_size`: background first, then foreground."""

    param_name = "window_data_param"
    top_count = (2, 2)
    misplaced = ("mean_file", "crop_size", "mirror")

    def setup(self) -> None:
        super().setup()
        if self.spec.transform_param.crop_size <= 2 * self.param.context_pad:
            raise self.error(
                "transform_param.crop_size", "crop_size must be given, and be over twice context_pad"
            )
        if self.augmentation or self.spec.transform_param.std_value:
            raise self.error("transform_param", "WindowData takes no std_value or augment_param")
        if not 0 <= self.param.fg_fraction <= 1:
            raise self.error("window_data_param.fg_fraction", "fg_fraction must be from 0 to 1")
        if self.param.crop_mode not in ("warp", "square"):
            raise self.error("window_data_param.crop_mode", 'crop_mode must be "warp" or "square"')
        if self.transform.scale not in (1, self.param.scale):
            self.warn(
                "transform_param.scale", "WindowData ignores this scale", "move it into window_data_param"
            )

    @cached_property
    def listed(self) -> windows.Windows:
        return windows.read_windows(self.source())

    @cached_property
    def folders(self) -> list[Path]:
        return [place.absolute() for place in (Path(), self.context.folder, self.source().parent)]

    @cached_property
    def pools(self) -> list[tuple[np.ndarray, int]]:
        """The background and the foreground windows, each with how many of them a batch has."""
        rows = self.listed.rows
        is_front = rows[:, 2] >= self.param.fg_threshold
        front, back = rows[is_front], rows[~is_front & (rows[:, 2] < self.param.bg_threshold)]
        back[:, 1] = 0
        if (front[:, 1] < 1).any():
            raise CaffeError("a foreground window has no class above 0, which is the background's")
        share = int(np.float32(self.batch_size) * np.float32(self.param.fg_fraction))
        pools = [(back, self.batch_size - share), (front, share)]
        for kind, (pool, count) in zip(("background", "foreground"), pools):
            if count and not len(pool):
                raise CaffeError(f"there is no {kind} window", help="change the thresholds or fg_fraction")
        return [(pool, count) for pool, count in pools if count]

    def item_shapes(self) -> list[Shape]:
        return [self.transform.shape((self.listed.channels, *self.transform.crop)), ()]

    def preprocessing(self) -> Preprocessing:
        size = self.transform.crop
        return self._steps(channels=self.listed.channels, size=size, scale=self.param.scale)

    def batch(self, number: int) -> list[np.ndarray]:
        random = generator(self.context.seed, BATCH, self.own_number(number))
        rows = np.concatenate([random.choice(pool, count) for pool, count in self.pools])
        flips = (random.random(len(rows)) < 0.5) & self.transform.mirror
        shape, param = self.shapes()[0], self.param
        batch = np.zeros(shape, np.float32)
        mean = self.transform.mean_for(shape[1:])
        means = np.broadcast_to(np.float32(0) if mean is None else mean, shape[1:])

        def draw(item: int) -> None:
            name = param.root_folder + self.listed.files[int(rows[item, 0])]
            image = images.load(locate(name, self.folders) or Path(name), shape[1])
            image = _swapped(image) if self.swaps_channels else image
            box = rows[item, 3:].astype(int).tolist()
            part, y, x = windows.warp(
                image, box, shape[2], param.context_pad, param.crop_mode == "square", flips[item]
            )
            place = np.s_[:, y : y + part.shape[1], x : x + part.shape[2]]
            batch[item][place] = (part - means[place]) * param.scale

        parallel_map(draw, range(len(rows)))
        return [batch, rows[:, 1].copy()]
