"""Clips from folders of frames, as three forks read them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.listing import Listing
from minicaffe.errors import MissingData
from minicaffe.layers.checks import positive
from minicaffe.layers.forks.listed import Finishing, Listed
from minicaffe.layers.registry import variant
from minicaffe.proto.caffe_pb2 import TRAIN, LayerParameter, VideoDataParameter


def _given(spec: LayerParameter, *names: str) -> bool:
    return any(field.name in names for field, _ in spec.video_data_param.ListFields())


def _is_c3ds(spec: LayerParameter) -> bool:
    return spec.HasField("image_data_param") or _given(
        spec, "use_image", "use_temporal_jitter", "sampling_rate", "show_data"
    )


def _is_tsns(spec: LayerParameter) -> bool:
    return _given(spec, "num_segments", "modality", "name_pattern", "grayscale")


class Clips(Listed):
    """Each line has a folder, a number and a class."""

    param_name = "video_data_param"
    top_count = (1, 2)
    own_transforms: tuple[str, ...] = ()
    form = "a folder, its first frame and a class"

    def setup(self) -> None:
        super().setup()
        self.finishing, self.size = Finishing(self, self.own_transforms), self.new_size()
        self.length = positive(self, f"{self.param_name}.new_length")
        self.crop = (self.spec.transform_param.crop_size,) * 2

    def open_listing(self) -> Listing:
        return Listing(self.source(), self.param.root_folder, self.context.folder, self.form, 3)

    def frames(self, index: int, names: Iterable[str], channels: int) -> list[np.ndarray]:
        loaded = [images.load(self.listing.file(index, inside=name), channels) for name in names]
        loaded = [images.resize(frame, *self.size) for frame in loaded] if self.size else loaded
        if len({frame.shape for frame in loaded}) > 1:
            raise self.listing.error(index, "the frames differ in size: give new_height and new_width")
        return loaded

    def finished(self, index: int, frames: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        clip = self.finishing.centred(np.stack(frames, 1))
        clip = clip[self.finishing.window(clip.shape[2:], self.crop, random if self.phase == TRAIN else None)]
        return [
            clip[..., :: -1 if self.finishing.mirrors(random) else 1],
            np.array(self.listing.number(index, 2)),
        ]


@variant("VideoData", "chuckcho/video-caffe", possible=lambda spec: not (_is_c3ds(spec) or _is_tsns(spec)))
class VideoCaffeClips(Clips):
    """N x C x `new_length` x H x W, and classes. A line has a folder of image_0001.jpg and so on, the clip's
    first frame, and its class.
    """

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        first = self.listing.number(index, 1)
        names = (f"image_{number:04}.jpg" for number in range(first, first + self.length))
        return self.finished(index, self.frames(index, names, 3 if self.param.is_color else 1), random)


@variant("VideoData", "facebookarchive/C3D", possible=_is_c3ds)
class C3dClips(Clips):
    """With C3D's own fields. As video-caffe's, but the frames are 000001.jpg and so on. With
    `use_temporal_jitter` a line gives the count of frames, and TRAIN draws the first. The first release,
    `VIDEO_DATA`, has its settings in `image_data_param`.
    """

    def setup(self) -> None:
        if self.spec.HasField("image_data_param"):
            self.param_name = "image_data_param"  # type: ignore[misc]
            for name in "scale", "mean_file", "crop_size", "mirror":
                if self.spec.image_data_param.HasField(name):
                    setattr(self.spec.transform_param, name, getattr(self.spec.image_data_param, name))
        super().setup()
        self.rate = positive(self, f"{self.param_name}.sampling_rate")

    def open_listing(self) -> Listing:
        if not self.param.use_image:
            cure = "ffmpeg -i clip.avi clip/%06d.jpg makes a folder; then set use_image: true"
            raise MissingData("only folders of frames can be read, not video files", help=cure)
        return super().open_listing()

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        first, span = self.listing.number(index, 1), self.length * self.rate
        if self.param.use_temporal_jitter:
            if first < span:
                raise self.listing.error(index, f"a clip needs {span} frames, but this has {first}")
            first = 1 + int(random.integers(first - span + 1)) * (self.phase == TRAIN)
        names = (f"{number:06}.jpg" for number in range(first, first + span, self.rate))
        return self.finished(index, self.frames(index, names, 3), random)


@variant("VideoData", "yjxiong/caffe", "mzolfaghari/ECO-efficient-video-understanding", possible=_is_tsns)
class Segments(Clips):
    """With TSN's own fields. A line has a folder, its count of frames, and its class. `new_length` frames are
    taken from each of `num_segments` equal parts, at random in TRAIN, and are all stacked as channels. A FLOW
    frame is two grey files, for x and y. `transform_param` may ask for TSN's crops.
    """

    own_transforms = ("fix_crop", "more_fix_crop", "multi_scale", "scale_ratios", "max_distort", "is_flow")
    form = "a folder, its count of frames and a class"
    # In quarters of the room that a crop leaves, down and across. The first five are always there.
    places = (
        (0, 0),
        (0, 4),
        (4, 0),
        (4, 4),
        (2, 2),
        (0, 2),
        (4, 2),
        (2, 0),
        (2, 4),
        (1, 1),
        (1, 3),
        (3, 1),
        (3, 3),
    )

    def setup(self) -> None:
        super().setup()
        self.segments = positive(self, "video_data_param.num_segments")
        self.is_flow = self.param.modality == VideoDataParameter.FLOW
        self.pattern = self.param.name_pattern or ("flow_%c_%04d.jpg" if self.is_flow else "image_%04d.jpg")
        try:
            self.names(1)
        except (TypeError, ValueError):
            message = f"name_pattern must hold {'%c and then %d' if self.is_flow else 'one %d'}"
            raise self.error("video_data_param.name_pattern", message) from None

    def names(self, frame: int) -> list[str]:
        return [self.pattern % (axis, frame) for axis in "xy"] if self.is_flow else [self.pattern % frame]

    def crop_window(self, size: Shape, random: np.random.Generator) -> tuple[Any, ...]:
        settings, crop = self.spec.transform_param, self.crop
        if self.phase != TRAIN or not settings.crop_size:
            return self.finishing.window(size, crop, None)
        if settings.multi_scale:
            ratios = np.array(settings.scale_ratios or (1, 0.875, 0.75, 0.66), np.float32)
            sides = [crop[0] if abs(side - crop[0]) < 3 else side for side in map(int, min(size) * ratios)]
            pairs = [
                (h, w)
                for i, h in enumerate(sides)
                for j, w in enumerate(sides)
                if abs(i - j) <= settings.max_distort
            ]
            crop = pairs[random.integers(len(pairs))]
        window = self.finishing.window(size, crop, random)
        if not settings.fix_crop:
            return window
        place = self.places[random.integers(len(self.places) if settings.more_fix_crop else 5)]
        starts = [(n - c) // 4 * quarters for n, c, quarters in zip(size, crop, place)]
        return ..., *(slice(start, start + length) for start, length in zip(starts, crop))

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        settings, each = self.spec.transform_param, self.listing.number(index, 1) // self.segments
        room, names = each - self.length + 1, list[str]()
        for segment in range(self.segments):
            start = (
                0
                if room < 1
                else segment * each + (int(random.integers(room)) if self.phase == TRAIN else room // 2)
            )
            names += (name for frame in range(self.length) for name in self.names(start + frame + 1))
        stack = np.concatenate(self.frames(index, names, 1 if self.is_flow or self.param.grayscale else 3))
        mirrors, window = self.finishing.mirrors(random), self.crop_window(stack.shape[1:], random)
        if mirrors and settings.is_flow:
            stack[::2] = 255 - stack[::2]
        if settings.crop_size and stack[window].shape[1:] != self.crop:
            item = self.finishing.centred(images.resize(stack[window], *self.crop))
        else:
            item = self.finishing.centred(stack)[window]
        return [item[..., :: -1 if mirrors else 1], np.array(self.listing.number(index, 2))]
