"""How images are prepared for a net that has no data layer: one rule for `train`, `test` and `predict`.

Flags come first; then the record of the run that made the weights; then the `transform_param` of the net's
Input layer. Other weights get what Caffe's data layers give, BGR from 0 to 255. A new net gets 0 to 1.
"""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minicaffe.backends.ops import Shape
from minicaffe.data.datasets import Dataset, ImageFiles
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.transform import Transform, crop_of, read_mean
from minicaffe.errors import CaffeError, MissingData, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike, resolve
from minicaffe.formats.weights import read_first_layer
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import LayerParameter, TransformationParameter
from minicaffe.training import pretrained
from minicaffe.training.folder import RunFolder

CAFFE = Preprocessing()
NEW_NET = Preprocessing(scale=1 / 255)
ASSUMED = (
    "The weights have no record of their preprocessing, so Caffe's convention applies; "
    "--scale, --mean and --rgb change it."
)
_ARRAY_FILES = (".npz", ".h5", ".hdf5", ".hdf", ".mat")


# What is known


def recorded(weights: Iterable[PathLike], net: Document, flags: Collection[str] = ()) -> Preprocessing | None:
    """Of the run that wrote the weights, or else the net. A run's folder may stand for its weights.

    `flags` names the steps that the user has given, and that need not be looked for.
    """
    paths = list(map(Path, weights))
    for path in paths:
        run = RunFolder(path if path.is_dir() else path.parent)
        if run.is_run and (path.is_dir() or path.name.startswith(f"{run.record.snapshot_prefix}_iter_")):
            return Preprocessing.load(run.path)
    if net.path and (run := RunFolder(net.folder)).is_run and net.path == run.file("deploy.prototxt"):
        return Preprocessing.load(run.path)
    if pretrained.applies(net, paths):
        return pretrained.preprocessing(net.message.name)
    # Weights that have left their folder still hold the layers that they were trained with.
    firsts = filter(None, map(read_first_layer, paths))
    return next((of_feed(layer, Path(), flags) for layer in firsts if layer.type == "Feed"), None)


def of_feed(layer: LayerParameter, folder: Path, flags: Collection[str] = ()) -> Preprocessing:
    """What a Feed layer does, as far as that can be told without its data."""
    param, steps = layer.feed_param, _of_transform(layer.transform_param, folder, flags)
    shape = tuple(param.shape[0].dim) if param.shape else None
    known: dict[str, Any] = {"shape": shape, "classes": tuple(param.class_name), "trained_on": "pixels"}
    known["crop_fraction"] = param.crop_fraction
    if not layer.HasField("transform_param"):
        known["trained_on"] = "numbers"
    elif param.source.lower().endswith(_ARRAY_FILES) and not layer.transform_param.HasField("rgb"):
        known["order"] = None
        if np.float32(steps.scale) != np.float32(NEW_NET.scale):  # they may have been floats
            known["trained_on"] = "numbers"
    return dataclasses.replace(steps, **known)


def noted(
    layers: Iterable[LayerParameter], folder: Path, flags: Collection[str] = ()
) -> Preprocessing | None:
    """What the `transform_param` of a net's Input layer asks for."""
    for layer in layers:
        if layer.type == "Input" and layer.HasField("transform_param"):
            steps = _of_transform(layer.transform_param, folder, flags)
            sides = [tuple(shape.dim[2:]) for shape in layer.input_param.shape[:1]]
            return dataclasses.replace(steps, crop=0) if sides == [steps.crop_sides] else steps
    return None


def _of_transform(param: TransformationParameter, folder: Path, flags: Collection[str]) -> Preprocessing:
    if "mean" in flags:
        param = copy.copy(param)
        param.ClearField("mean_file")
    try:
        mean = Transform(param, False, folder).mean
    except MissingData as error:
        error.help = "the net takes images less this mean image; put it back, or give --mean"
        raise
    return Preprocessing(
        order="RGB" if param.rgb else "BGR",
        crop=param.crop_size or crop_of(param) or 0,
        mean=mean,
        mean_file=resolve(param.mean_file, folder).absolute() if param.mean_file else None,
        scale=param.scale,
        std=np.array(param.std_value, np.float32) if param.std_value else None,
    )


# What the flags change


def with_flags(
    known: Preprocessing,
    declared: Shape,
    size: int | Sequence[int] | None = None,
    crop: int | None = None,
    order: str | None = None,
    mean: PathLike | ArrayLike | None = None,
    scale: float | None = None,
    std: ArrayLike | None = None,
) -> Preprocessing:
    """The `known` steps for an input of `declared`, with the given ones in their place."""
    channels = declared[0] if len(declared) == 3 and declared[0] in (1, 3) else 3
    given: dict[str, Any] = {"crop": crop, "order": order and order.upper(), "scale": scale}
    given = {name: value for name, value in given.items() if value is not None}
    if mean is not None:
        given |= _mean(mean)
    if std is not None:
        given["std"] = np.array(std, np.float32).ravel()
    if given.get("order", "BGR") not in ("BGR", "RGB"):
        raise CaffeError(f'order must be "BGR" or "RGB", not {quoted(order)}')
    if size is not None:
        sides = np.ravel(size).tolist()
        if sides != [0] and (len(sides) not in (1, 2) or min(sides) < 1):
            raise CaffeError("size must be a side, or a height and a width, or 0 to keep each image's own")
        given |= {"size": (sides[0], sides[-1]) if sides[0] else None, "shape": None}
    if known.trained_on is None or (known.trained_on == "numbers" and scale is not None):
        own: dict[str, Any] = {
            "channels": channels,
            "shape": None if crop else declared,
            "order": known.order or "BGR",
        }
        return dataclasses.replace(known, trained_on=None, **own | given)
    steps = dataclasses.replace(known, **given)
    told = dataclasses.replace(known, order=known.order or steps.order)
    if known.trained_on == "pixels" and (str(steps) != str(told) or _listed(steps) != _listed(known)):
        logger.warning("The flags depart from training, whose images were %s.", known)
    return steps


def _listed(steps: Preprocessing) -> list[float]:
    return [] if steps.mean is None else steps.mean.ravel().tolist()


def _mean(mean: PathLike | ArrayLike) -> dict[str, Any]:
    if isinstance(mean, str | os.PathLike):
        return {"mean": read_mean(Path(mean)), "mean_file": Path(mean).absolute()}
    values = np.array(mean, np.float32)
    if any(size != 1 for size in values.shape[:-3]):
        raise CaffeError("the mean must be one image, of channels x height x width")
    image = values.ravel() if values.ndim < 2 else values.reshape((1, *values.shape)[-3:])
    return {"mean": image, "mean_file": None}


def for_input(known: Preprocessing, declared: Shape) -> Preprocessing:
    """`known`, less its size and crop if it is to train a net whose input has another shape."""
    if known.trained_on != "pixels":
        return known
    item = known.shape or (*declared[:1], *(known.size or declared[1:]))
    if declared in (item, (item[0], *known.crop_sides)):
        return known
    return dataclasses.replace(known, size=None, shape=declared, crop=0)


# The same steps, as a Feed layer


def as_records(steps: Preprocessing | None, declared: Shape) -> list[LayerParameter]:
    """A layer to put first in a weights file, where `recorded` finds it and Caffe passes over it.

    There is none if the steps are not training's, or have a mean image that is in no file.
    """
    if not (steps and steps.trained_on) or (
        steps.mean is not None and steps.mean.ndim > 1 and not steps.mean_file
    ):
        return []
    layer = LayerParameter(name="minicaffe_preprocessing", type="Feed")
    layer.feed_param.shape.add(dim=steps.shape or (*declared[:1], *(steps.size or declared[1:])))
    layer.feed_param.class_name.extend(steps.classes)
    write_steps(steps, layer, steps.trained_on == "pixels")
    if steps.trained_on == "pixels" and (steps.order or steps.channels == 1):
        layer.transform_param.rgb = steps.order == "RGB"
    else:  # as with the arrays that it was trained on, the order of channels is unknown
        layer.feed_param.source = "arrays.npz"
    return [layer]


def write_steps(steps: Preprocessing, layer: LayerParameter, pixels: bool = True) -> None:
    param = layer.transform_param
    if steps.scale != 1 or pixels:
        param.scale = steps.scale
    if steps.crop_fraction and pixels:
        layer.feed_param.crop_fraction = steps.crop_fraction
    steps.write_crop(param)
    if steps.mean is not None and steps.mean.ndim == 1:
        param.mean_value.extend(steps.mean.tolist())
    elif steps.mean is not None:
        param.mean_file = str(steps.mean_file)
    if steps.std is not None:
        param.std_value.extend(steps.std.tolist())


class Feeding:
    """The steps for one data set, which a Feed layer then takes just as `predict` would.

    `known` is None for a net that starts from its fillers.
    """

    def __init__(self, known: Preprocessing | None, declared: Shape, dataset: Dataset, **flags: Any) -> None:
        self.dataset = dataset
        basis = known or (NEW_NET if dataset.holds_pixels else CAFFE)
        self.steps = steps = with_flags(basis, declared, **flags)
        # A new net takes the data's own order, and arrays have no order unless a record or a flag says so.
        is_told = flags.get("order") or (
            known and (known.trained_on or known.order == "RGB" or dataset.order)
        )
        self.order = steps.order if is_told and dataset.holds_pixels else None
        self.shape = self._shape(declared)  # of an item, before it is cropped
        if flags.get("order") and len(self.shape) != 3:
            raise CaffeError(f"the net takes items of {shape_text(declared)}, with no channels to order")
        if isinstance(dataset, ImageFiles):
            steps.refuse_unknown_images()

    @property
    def is_prepared(self) -> bool:
        """Whether the data is floats for a net that was trained on pixels. Those go in as they are."""
        return self.steps.trained_on == "pixels" and not self.dataset.holds_pixels

    @property
    def input_shape(self) -> Shape:
        """Of the items that the net gets."""
        return (
            (self.shape[0], *self.steps.crop_sides)
            if self.steps.crop and not self.is_prepared
            else self.shape
        )

    def _shape(self, declared: Shape) -> Shape:
        steps = self.steps
        if self.is_prepared or (steps.trained_on == "numbers" and not steps.crop):
            return declared
        if steps.shape:
            return steps.shape
        if len(declared) != 3:
            message = f"the net takes items of {shape_text(declared)}, with no height and width to set"
            raise CaffeError(message, help="leave out --size and --crop")
        if not steps.size and isinstance(self.dataset, ImageFiles):
            if steps.trained_on:  # training's images were of many sizes
                return declared
            raise CaffeError("the images of a batch must all have one size", help="give it with --size")
        return (declared[0], *(steps.size or self.dataset.shapes[0][1:]))

    def write_into(self, layer: LayerParameter) -> None:
        """Set the layer's `transform_param`. What that says of augmentation stays."""
        steps, param = self.steps, layer.transform_param
        for name in ("scale", "crop_size", "crop_h", "crop_w", "mean_file", "mean_value", "std_value", "rgb"):
            param.ClearField(name)
        if self.is_prepared:
            first = self.dataset.read(np.arange(min(len(self.dataset), 32)), self.dataset.shapes[:1])[0]
            steps.refuse_raw_pixels(first, layer.feed_param.source)
        else:
            write_steps(steps, layer, self.dataset.holds_pixels)
            if self.order and len(self.shape) == 3 and self.shape[0] == 3:
                param.rgb = self.order == "RGB"
        if not param.ListFields():
            layer.ClearField("transform_param")
