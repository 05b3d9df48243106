"""Feeding a net that has no data layer of its own, from `--data` or from the bundled sample."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import datasets
from minicaffe.data.datasets import SAMPLE, Dataset, open_dataset
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.paths import PathLike
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter


class Description(NamedTuple):
    items: int
    shape: Shape  # of an item of the first top, as the data has it
    classes: int  # 0 if the labels are not class numbers
    names: list[str]  # of the classes, if the data names them


def describe(
    path: PathLike | None,
    phase: int = TRAIN,
    tops: Sequence[str] = ("data", "label"),
    classes: int | None = None,
    holdout: float = 0,
) -> Description:
    """What `source_layer` would feed with these arguments."""
    dataset = dataset_of(path, phase, tops)
    labels = dataset.labels()
    count = len(dataset.names) or (int(labels.max()) + 1 if are_classes(labels) else 0)
    if path is None and classes:
        count = min(count, classes)
    chosen = choose(dataset, phase, count if path is None else 0, holdout)
    return Description(
        len(dataset if chosen is None else chosen), dataset.shapes[0], count, [*dataset.names[:count]]
    )


def are_classes(labels: np.ndarray) -> bool:
    return bool(len(labels) and np.all((labels >= 0) & (labels < 1 << 24) & (labels == np.floor(labels))))


def dataset_of(path: PathLike | None, phase: int, tops: Sequence[str], names: Sequence[str] = ()) -> Dataset:
    return open_dataset(_place(path), phase, tops, names)


def has_test_split(path: PathLike | None) -> bool:
    """Whether `path` has items of its own for TEST: the sample, IDX files, or train/ and val/ folders."""
    return datasets.has_test_split(_place(path))


def source_layer(
    path: PathLike | None,
    tops: Sequence[str],
    batch_size: int,
    phase: int,
    item_shapes: Sequence[Shape | None],
    classes: int | None = None,
    names: Sequence[str] = (),
    holdout: float = 0,
) -> LayerParameter:
    """The Feed layer that gives `tops` from `path` in `phase`; from the bundled sample if `path` is None.

    An item shape of None is the data's own. The sample, and no other data, is cut to `classes`. For test
    data, pass the training data's class `names`, so that class folders get the same numbers in both.
    With `holdout`, TEST has that share of the items and TRAIN has the rest.
    """
    dataset = dataset_of(path, phase, tops, names)
    layer = LayerParameter(name=tops[0], type="Feed", top=tops)
    layer.include.add(phase=phase)
    param = layer.feed_param
    param.batch_size = batch_size
    if path is not None:
        param.source = os.path.abspath(path)
    elif classes and classes < len(dataset.names):
        param.classes = classes
    if phase == TRAIN:
        param.shuffle = True
    if holdout:
        param.holdout = holdout
    param.class_name.extend(dataset.names[: param.classes or None])
    for shape in column_shapes(dataset, item_shapes):
        param.shape.add(dim=shape)
    if dataset.holds_pixels:
        layer.transform_param.scale = 1 / 255
    return layer


def column_shapes(dataset: Dataset, wanted: Sequence[Shape | None]) -> list[Shape]:
    own = dataset.shapes if None in wanted or len(wanted) > 2 else [(), ()]
    if len(wanted) > len(own):
        message = f"the data has only items and labels, but the net wants {len(wanted)} inputs"
        raise CaffeError(message, help="give --data an npz or HDF5 file with an array named for each input")
    return [natural if shape is None else tuple(shape) for shape, natural in zip(wanted, own)]


def choose(dataset: Dataset, phase: int, classes: int, holdout: float) -> np.ndarray | None:
    """The numbers of the items that are fed, or None for all."""
    if not classes and not holdout:
        return None
    chosen = np.flatnonzero(dataset.labels() < classes) if classes else np.arange(len(dataset))
    if holdout:
        # Multiples of the golden ratio spread evenly, so data sorted by class or in cycles is split fairly.
        held = np.arange(len(chosen)) * 0.6180339887498949 % 1 < holdout
        chosen = chosen[held == (phase == TEST)]
    if not len(chosen):
        raise CaffeError(
            f"no items are left for {quoted('TEST' if phase == TEST else 'TRAIN')}", help="give more data"
        )
    return chosen


def _place(path: PathLike | None) -> Path:
    return SAMPLE if path is None else Path(path)
