"""SSD's data layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import box_files
from minicaffe.data.box_folders import BoxFolder
from minicaffe.data.databases import Database, backend_of, open_database
from minicaffe.data.order import BATCH, Order, generator
from minicaffe.data.prefetch import parallel_map
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.transform import crop_of
from minicaffe.errors import MissingData
from minicaffe.formats.paths import resolve
from minicaffe.layers.data import Stored
from minicaffe.layers.forks.box_augmentation import Samplers, fitted, sampled, within
from minicaffe.layers.forks.listed import Finishing, stacked
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN, ResizeParameter

Item = Callable[[], tuple[np.ndarray, np.ndarray]]  # decodes an image, and gives its objects too


@register("AnnotatedData")
class AnnotatedData(Stored):
    """Images and their boxes. From SSD.

    `source` is a database of AnnotatedDatum, or a folder in the layout of Pascal VOC, COCO or YOLO. Each
    image is distorted, expanded, cropped by a `batch_sampler`, resized, cropped again and mirrored, as far as
    the settings ask. The labels are 1 x 1 x B x 8, with rows of (image, class, instance, x0, y0, x1, y1,
    difficult), or one row of -1s. Unlike the fork, it does not pass images through JPEG between the steps.
    """

    param_name = "data_param"
    top_count = (1, 2)
    sized_by_values = True

    def setup(self) -> None:
        super().setup()
        own = (
            "resize_param",
            "noise_param",
            "emit_constraint",
            "distort_param",
            "expand_param",
            "crop_h",
            "crop_w",
            "rgb",
            "std_value",
        )
        self.finishing = Finishing(self, own)
        self.transform = wanted = self.spec.transform_param
        self.crop = crop_of(wanted)
        self.channels = 3 if wanted.force_color else 1 if wanted.force_gray else None
        resize, samplers = wanted.resize_param, self.spec.annotated_data_param.batch_sampler
        noises = [
            field.name for field, value in wanted.noise_param.ListFields() if field.name != "prob" and value
        ]
        for field, is_wrong, message in (
            (
                "resize_param",
                wanted.HasField("resize_param") and not (resize.height and resize.width),
                "needs a height and a width",
            ),
            (
                "resize_param",
                resize.resize_mode == ResizeParameter.FIT_SMALL_SIZE
                and self.batch_size > 1
                and not self.crop,
                "with FIT_SMALL_SIZE needs a batch_size of 1",
            ),
            (
                "resize_param",
                resize.height_scale or resize.width_scale,
                "with height_scale or width_scale is not supported",
            ),
            (
                "expand_param",
                not wanted.expand_param.max_expand_ratio >= 1,
                "needs a max_expand_ratio of at least 1",
            ),
            ("noise_param", noises, "is not supported"),
            ("std_value", not all(0 < value < math.inf for value in wanted.std_value), "must be above 0"),
        ):
            if is_wrong:
                raise self.error(f"transform_param.{field}", f"{field} {message}")
        for index, s in enumerate(each.sampler for each in samplers):
            if not (
                0 < s.min_scale <= s.max_scale <= 1
                and 0 < s.min_aspect_ratio <= s.max_aspect_ratio < math.inf
            ):
                message = "each min must be above 0 and at most its max, and max_scale at most 1"
                raise self.error(f"annotated_data_param.batch_sampler.{index}", message)
        self.samplers = Samplers(samplers)

    @cached_property
    def store(self) -> Database | BoxFolder:
        path = self.source()
        if backend_of(path):
            return open_database(path)
        return BoxFolder(path, self.phase == TRAIN, self.spec.annotated_data_param.holdout, self.labels)

    @cached_property
    def labels(self) -> dict[str, int]:
        """The classes' numbers, if the settings name them."""
        own = self.spec.annotated_data_param
        if own.label_map_file and not own.class_name:
            return box_files.read_label_map(resolve(own.label_map_file, self.context.folder))
        return {name: label for label, name in enumerate(own.class_name, 1)}

    def item_count(self) -> int:
        return len(self.store)

    @property
    def has_random_order(self) -> bool:
        return bool(self.param.shuffle)

    def preprocessing(self) -> Preprocessing:
        wanted, (channels, *size) = self.transform, self._shapes[0][1:]
        if self.crop or wanted.resize_param.resize_mode != ResizeParameter.WARP:
            return super().preprocessing()  # boxes could not be put back in their places
        names = {0: "background"}
        with suppress(MissingData):  # a database needs no label map
            labels = self.store.labels if isinstance(self.store, BoxFolder) else self.labels
            names = {label: name for name, label in labels.items()} | names
        means = self.finishing.channel_means(channels) if wanted.mean_value else None
        return Preprocessing(
            channels=channels,
            order="RGB" if wanted.rgb else "BGR",
            size=tuple(size),
            mean=self.finishing.mean_image.reshape(channels, *size) if wanted.mean_file else means,
            std=np.array(wanted.std_value, np.float32) if wanted.std_value else None,
            scale=wanted.scale,
            trained_on="pixels",
            classes=tuple(names.get(label, str(label)) for label in range(max(names) + 1))
            if max(names)
            else (),
        )

    @cached_property
    def order(self) -> Order:
        run = self.store.run_length if isinstance(self.store, Database) else 1
        return Order(len(self.store), self.param.shuffle, self.context.seed, run)

    def items(self, number: int) -> list[Item]:
        store, span = self.store, self.batch_size * self.ranks
        if isinstance(store, BoxFolder):
            return [
                partial(store.read, index, self.channels or 3)
                for index in self.share(self.order, 0, number).tolist()
            ]
        if self.param.shuffle:
            records = store.pick(self.share(self.order, 0, number).tolist())
        else:
            records = store.read_on(number * span, span)[self.rank :: self.ranks]
        return [partial(box_files.unpack, record, self.channels) for record in records]

    def prepared(self, item: Item, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        (image, objects), wanted = item(), self.transform
        order = slice(None, None, -1 if wanted.rgb else 1)  # of the channels
        fill = (
            self.finishing.mean_image.reshape(len(image), -1).mean(axis=1)
            if wanted.mean_file
            else self.finishing.channel_means(len(image))
        )
        image, objects = sampled(image, objects, wanted, self.samplers, fill[order], random)
        if wanted.HasField("resize_param"):
            image, objects = fitted(image, objects, wanted.resize_param, random)
        _, rows, columns = window = self.finishing.window(
            image.shape[1:], self.crop, random if self.phase == TRAIN else None
        )
        region = np.array([columns.start, rows.start, columns.stop, rows.stop]) / (image.shape[:0:-1] * 2)
        image, objects = self.finishing.centred(image[order])[window], within(objects, region, wanted)
        if wanted.std_value:
            image /= self.finishing.for_channels("std_value", len(image))[:, None, None]
        if self.finishing.mirrors(random):
            image, objects[:, [2, 4]] = image[..., ::-1], 1 - objects[:, [4, 2]]
        return image, objects

    def made(self, items: Sequence[Item], number: int) -> list[np.ndarray]:
        def make(place: int) -> tuple[np.ndarray, np.ndarray]:
            return self.prepared(
                items[place], generator(self.context.seed, BATCH, self.own_number(number), place)
            )

        pictures, objects = zip(*parallel_map(make, range(len(items))))
        places = np.repeat(np.arange(len(items)), list(map(len, objects)))
        labels = np.column_stack([places, np.concatenate(objects)]) if len(places) else np.full((1, 8), -1)
        return [stacked(pictures), labels.astype(np.float32)[None, None]]

    def batch(self, number: int) -> list[np.ndarray]:
        return self.made(self.items(number), number)

    @cached_property
    def _shapes(self) -> list[Shape]:
        with self._blaming_source():
            store = self.store
            first = (
                partial(store.read, 0, self.channels or 3)
                if isinstance(store, BoxFolder)
                else partial(box_files.unpack, store.first()[1], self.channels)
            )
            image, labels = self.made([first], 0)
        return [(self.batch_size, *image.shape[1:]), labels.shape][: len(self.spec.top)]
