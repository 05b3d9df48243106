"""The data layer that `--data` stands for."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import feed, framing, images
from minicaffe.data.datasets import SAMPLE, Dataset, ImageFiles, open_dataset
from minicaffe.data.order import BalancedOrder, Order
from minicaffe.data.prefetch import parallel_map
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError
from minicaffe.layers.base import MANY
from minicaffe.layers.data import Transformed
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN


@register("Feed")
class Feed(Transformed):
    """minicaffe's own: whatever `--data` takes, or with no source the bundled sample, fitted to `shape`."""

    param_name = "feed_param"
    top_count = (1, MANY)
    misplaced = ()

    def setup(self) -> None:
        super().setup()
        shapes = [tuple(shape.dim) for shape in self.param.shape]
        if len(shapes) > len(self.spec.top) or any(size < 1 for shape in shapes for size in shape):
            raise self.error("feed_param.shape", "give at most one shape for each top, with positive sizes")
        if not 0 <= self.param.holdout < 1:
            raise self.error("feed_param.holdout", "holdout must be at least 0 and below 1")
        if not 0 <= self.param.crop_fraction <= 1:
            raise self.error("feed_param.crop_fraction", "crop_fraction must be from 0 to 1")
        self.wanted: list[Shape | None] = [*shapes, *[None] * (len(self.spec.top) - len(shapes))]

    @cached_property
    def dataset(self) -> Dataset:
        path = self.source() if self.param.source else SAMPLE
        return open_dataset(path, self.phase, list(self.spec.top), list(self.param.class_name))

    @cached_property
    def columns(self) -> list[Shape]:
        return feed.column_shapes(self.dataset, self.wanted)

    @cached_property
    def chosen(self) -> np.ndarray | None:
        return feed.choose(self.dataset, self.phase, self.param.classes, self.param.holdout)

    @cached_property
    def numbers(self) -> np.ndarray:
        """Of the items that are fed."""
        return np.arange(len(self.dataset)) if self.chosen is None else self.chosen

    @cached_property
    def labels(self) -> np.ndarray:
        """The class of each item that is fed. It is empty if the labels are not classes."""
        labels = self.dataset.labels()
        return labels[self.numbers].astype(int) if feed.are_classes(labels) else np.empty(0, int)

    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.param.class_name))

    @cached_property
    def order(self) -> Order:
        if not (self.param.balanced and self.phase == TRAIN):
            return Order(len(self.numbers), self.param.shuffle, self.context.seed, self.dataset.run)
        if not len(self.labels):
            raise self.error("feed_param.balanced", "only items that each have one class can be balanced")
        return BalancedOrder(self.labels, self.context.seed)

    def item_name(self, place: int) -> str:
        """Of the item that is fed at that place in the run."""
        return self.dataset.name_of(int(self.numbers[self.order.take(place, 1)[0]]))

    @property
    def takes_pictures(self) -> bool:
        return self.dataset.holds_pixels and all(
            map(images.is_image_shape, (self.columns[0], self.dataset.shapes[0]))
        )

    @property
    def has_maps(self) -> bool:
        """Whether the labels have places in the image, so that they would have to move with it."""
        return any(len(shape) > 1 and math.prod(shape[-2:]) > max(shape[-2:]) for shape in self.columns[1:])

    @cached_property
    def framer(self) -> framing.Framer | None:
        fraction, augmentation = self.param.crop_fraction, self.augmentation
        if not (fraction or augmentation):
            return None
        field = "feed_param.crop_fraction" if fraction else "transform_param.augment_param"
        if not self.takes_pictures:
            raise self.error(
                field, "the data and the net's input must both be grey or colour images of bytes"
            )
        if self.has_maps and (fraction or (augmentation and framing.moves_pixels(augmentation))):
            raise self.error(
                field, "this would move the pixels, but not the maps of labels that go with them"
            )
        return framing.Framer(self.dataset, self.columns[0], fraction, augmentation)

    def unreadable(self) -> list[CaffeError]:
        """Decode every image file that is fed, and give what went wrong."""
        dataset, framer = self.dataset, self.framer
        if not isinstance(dataset, ImageFiles):
            return []

        def attempt(number: int) -> CaffeError | None:
            try:
                pixels = dataset.load(number)
            except CaffeError as error:
                return error.with_traceback(None)
            if framer:
                framer.offer(number, pixels)
            return None

        parts = np.array_split(self.numbers, len(self.numbers) // 1024 + 1)
        return [error for part in parts for error in parallel_map(attempt, part.tolist()) if error]

    def item_count(self) -> int:
        return len(self.dataset if self.chosen is None else self.chosen)

    @property
    def has_random_order(self) -> bool:
        return bool(self.param.shuffle or self.param.balanced)

    def item_shapes(self) -> list[Shape]:
        self.framer  # noqa: B018 (for its checks)
        return [self.transform.shape(self.columns[0]), *self.columns[1:]]

    def stored_order(self) -> str | None:
        return self.dataset.order

    def preprocessing(self) -> Preprocessing:
        return self._steps(
            shape=self.columns[0],
            classes=tuple(self.param.class_name),
            crop_fraction=self.param.crop_fraction,
            **self.dataset.origin(),
        )

    def batch(self, number: int) -> list[np.ndarray]:
        numbers = self.numbers[self.share(self.order, 0, number)]
        if self.framer:
            items = self.framer.batch(numbers.tolist(), self.randoms(number))
            others = self.dataset.read_rest(numbers, self.columns[1:])
        else:
            items, *others = self.dataset.read(numbers, self.columns)
        return [self.transformed(items, number), *(column.astype(np.float32) for column in others)]
