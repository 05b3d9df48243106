"""What SSD does to an image and its boxes: distort, expand, sample a crop, resize.

Objects are rows of (class, instance, x0, y0, x1, y1, difficult), with corners as fractions of the image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data.colours import distorted_colours
from minicaffe.data.interpolation import resized
from minicaffe.layers.forks import boxes
from minicaffe.proto.caffe_pb2 import (
    BatchSampler,
    DistortionParameter,
    EmitConstraint,
    ResizeParameter,
    TransformationParameter,
)

Random = np.random.Generator
CORNERS = slice(2, 6)
WHOLE_IMAGE = np.array([0.0, 0, 1, 1])
_PAD_MODES = {ResizeParameter.MIRRORED: "reflect", ResizeParameter.REPEAT_NEAREST: "edge"}


class Distortion(NamedTuple):
    """One draw of `distort_param`."""

    brightness: float = 0
    contrast: float = 1
    saturation: float = 1
    hue: float = 0
    contrasts_first: bool = True
    order: Sequence[int] | None = None

    @staticmethod
    def draw(s: DistortionParameter, random: Random) -> Distortion:
        draws = iter(random.random(10).tolist())

        def maybe(chance: float, low: float, high: float, otherwise: float) -> float:
            return low + next(draws) * (high - low) if next(draws) < chance else otherwise

        return Distortion(
            maybe(s.brightness_prob, -s.brightness_delta, s.brightness_delta, 0),
            maybe(s.contrast_prob, s.contrast_lower, s.contrast_upper, 1),
            maybe(s.saturation_prob, s.saturation_lower, s.saturation_upper, 1),
            maybe(s.hue_prob, -s.hue_delta, s.hue_delta, 0),
            next(draws) > 0.5,
            random.permutation(3).tolist() if next(draws) < s.random_order_prob else None,
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        before, after = (self.contrast, 1) if self.contrasts_first else (1, self.contrast)
        image = distorted_colours(image, self.brightness, before, self.saturation, self.hue, after)
        return image[self.order] if self.order and len(image) == 3 else image


class Samplers:
    """Every `batch_sampler`'s trials, made all at once."""

    def __init__(self, samplers: Sequence[BatchSampler]) -> None:
        used = [each for each in samplers if each.use_original_image]
        trials = [each.max_trials for each in used]

        def by_trial(values: Sequence[Any], width: int) -> np.ndarray:
            return np.repeat(np.reshape(values, (len(used), width)), trials, axis=0).T

        ranges = [
            (s.min_scale, s.min_aspect_ratio, s.max_scale, s.max_aspect_ratio)
            for s in (each.sampler for each in used)
        ]
        self.least, self.most = np.split(by_trial(ranges, 4), 2)
        self.starts = by_trial(np.cumsum(trials) - trials, 1)[0].astype(np.intp)
        self.quotas = by_trial(
            [each.max_sample if each.HasField("max_sample") else math.inf for each in used], 1
        )[0]
        self.is_free = by_trial([not each.sample_constraint.ListFields() for each in used], 1)[0].astype(bool)
        self.bounds = {}
        for measure in "jaccard_overlap", "sample_coverage", "object_coverage":
            given = [
                {field.name: value for field, value in each.sample_constraint.ListFields()} for each in used
            ]
            pairs = [
                (each.get(f"min_{measure}", -math.inf), each.get(f"max_{measure}", math.inf))
                for each in given
            ]
            if np.isfinite(pairs).any():
                self.bounds[measure] = by_trial(pairs, 2)

    def choose(self, corners: np.ndarray, random: Random) -> np.ndarray | None:
        """One of the crops that suit these boxes."""
        draws = random.random((4, len(self.starts)))
        scale, ratio = self.least + draws[:2] * (self.most - self.least)
        stretch = np.sqrt(ratio).clip(scale, 1 / scale)
        size = np.array([scale * stretch, scale / stretch])
        low = draws[2:] * (1 - size)
        crops = np.concatenate([low, low + size]).T
        shared, own, theirs = (
            boxes.intersections(corners, crops),
            scale * scale,
            boxes.areas(corners)[:, None],
        )
        suits = np.ones(shared.shape, bool)
        for measure, (least, most) in self.bounds.items():
            whole = (
                own
                if measure == "sample_coverage"
                else theirs
                if measure == "object_coverage"
                else own + theirs - shared
            )
            share = shared / np.maximum(whole, 1e-30)
            suits &= (share >= least) & (share <= most)
        is_good = suits.any(axis=0) | self.is_free
        earlier = is_good.cumsum() - is_good
        chosen = np.flatnonzero(is_good & (earlier - earlier[self.starts] < self.quotas))
        return crops[chosen[random.integers(len(chosen))]].clip(0, 1) if len(chosen) else None


def within(objects: np.ndarray, region: np.ndarray, param: TransformationParameter) -> np.ndarray:
    """The objects that remain in a region of the image, with their corners as fractions of it."""
    corners, result = objects[:, CORNERS], objects.copy()
    result[:, CORNERS] = boxes.projected(corners, region)
    kept = (result[:, 4] > result[:, 2]) & (result[:, 5] > result[:, 3])
    if param.HasField("emit_constraint") and param.emit_constraint.emit_type == EmitConstraint.CENTER:
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        kept &= ((centres >= region[:2]) & (centres <= region[2:])).all(axis=1)
    elif param.HasField("emit_constraint"):
        kept &= boxes.intersections(corners, region[None])[
            :, 0
        ] > param.emit_constraint.emit_overlap * boxes.areas(corners)
    return result[kept]


def sampled(
    image: np.ndarray,
    objects: np.ndarray,
    param: TransformationParameter,
    samplers: Samplers,
    fill: np.ndarray,
    random: Random,
) -> tuple[np.ndarray, np.ndarray]:
    """The distorted image on a larger canvas, cropped. Only what the crop shows is ever made."""
    size = canvas = np.array(image.shape[:0:-1])  # like corners, these are x and then y
    origin, expansion = np.zeros(2, int), param.expand_param
    if abs(expansion.max_expand_ratio - 1) >= 0.01 and random.random() <= expansion.prob:
        canvas = (size * random.uniform(1, expansion.max_expand_ratio)).astype(int)
        origin = (random.random(2) * (canvas - size)).astype(int)
        objects = within(objects, np.concatenate([-origin / size, (canvas - origin) / size]), param)
    start, extent = np.zeros(2, int), canvas
    if len(samplers.starts) and (crop := samplers.choose(objects[:, CORNERS], random)) is not None:
        start, extent = (
            (crop[:2] * canvas).astype(int),
            np.maximum(((crop[2:] - crop[:2]) * canvas).astype(int), 1),
        )
        objects = within(objects, crop, param)
    (left, top), (width, height) = (start - origin).tolist(), extent.tolist()
    part = image[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if param.HasField("distort_param") and part.size:
        part = Distortion.draw(param.distort_param, random)(part)
    return _placed(part, (height, width), max(-top, 0), max(-left, 0), fill), objects


def _placed(part: np.ndarray, size: Shape, top: int, left: int, fill: np.ndarray) -> np.ndarray:
    if part.shape[1:] == size:
        return part
    canvas = np.empty((len(part), *size), part.dtype)
    canvas[:] = np.rint(fill).clip(0, 255).reshape(-1, 1, 1)
    canvas[:, top : top + part.shape[1], left : left + part.shape[2]] = part
    return canvas


def unpadded(size: Shape, resize: ResizeParameter) -> np.ndarray:
    """Where FIT_LARGE_SIZE_AND_PAD puts an image of this size, as fractions of the result."""
    ratio = size[1] / size[0] / (resize.width / resize.height)
    x, y = (1 - min(ratio, 1)) / 2, (1 - min(1 / ratio, 1)) / 2
    return np.array([x, y, 1 - x, 1 - y])


def fitted(
    image: np.ndarray, objects: np.ndarray, resize: ResizeParameter, random: Random
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `resize_param`."""
    modes, size, f = resize.interp_mode, (resize.height, resize.width), np.float32
    interpolation = (
        ResizeParameter.Interp_mode.Name(modes[random.integers(len(modes))]) if modes else "LINEAR"
    )
    objects, aspect = objects.copy(), f(image.shape[2]) / f(image.shape[1])
    objects[:, CORNERS] = objects[:, CORNERS].clip((0, 0, -math.inf, -math.inf), (math.inf, math.inf, 1, 1))
    if resize.resize_mode == ResizeParameter.WARP:
        return resized(image, size, interpolation), objects
    by_width, by_height = (
        (max(int(f(size[1]) / aspect), 1), size[1]),
        (size[0], max(int(aspect * f(size[0])), 1)),
    )
    wanted = f(size[1]) / f(size[0])
    if resize.resize_mode == ResizeParameter.FIT_SMALL_SIZE:
        return resized(image, by_width if aspect < wanted else by_height, interpolation), objects
    x0, y0, x1, y1 = unpadded(image.shape[1:], resize)
    objects[:, CORNERS] = objects[:, CORNERS] * (x1 - x0, y1 - y0, x1 - x0, y1 - y0) + (x0, y0, x0, y0)
    image = resized(image, by_width if aspect > wanted else by_height, interpolation)
    pads = [((whole - part) // 2, (whole - part + 1) // 2) for whole, part in zip(size, image.shape[1:])]
    if resize.pad_mode == ResizeParameter.CONSTANT:
        return _placed(
            image, size, pads[0][0], pads[1][0], np.resize(resize.pad_value or [0], len(image))
        ), objects
    return np.pad(image, [(0, 0), *pads], _PAD_MODES[resize.pad_mode]), objects  # type: ignore[call-overload]
