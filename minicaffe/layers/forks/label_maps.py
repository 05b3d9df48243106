"""Data layers that give images together with a label for each pixel."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.interpolation import resized
from minicaffe.data.listing import Listing
from minicaffe.errors import shape_text
from minicaffe.layers.forks.listed import Finishing, Listed
from minicaffe.layers.registry import register, variant
from minicaffe.proto.caffe_pb2 import TRAIN, ImageDataParameter, LayerParameter


class LabelMaps(Listed):
    """Each line has the paths of an image and of its labels, which are read as grey."""

    param_name = "image_data_param"
    top_count = (2, 2)

    def setup(self) -> None:
        super().setup()
        self.finishing, self.size = Finishing(self), self.new_size()
        self.crop: Shape = (self.spec.transform_param.crop_size,) * 2

    def open_listing(self) -> Listing:
        return Listing(self.source(), self.param.root_folder, self.context.folder, "two paths", 2)

    def image(self, index: int) -> np.ndarray:
        image = images.load(self.listing.file(index), 3 if self.param.is_color else 1)
        return images.resize(image, *self.size) if self.size else image

    def labels(self, index: int, size: Shape, interpolation: str = "NEAREST") -> np.ndarray:
        labels = images.load(self.listing.file(index, 1), 1)
        if not self.size and labels.shape[1:] != size:
            message = f"the image is {shape_text(size)}, but its labels are {shape_text(labels.shape[1:])}"
            raise self.listing.error(index, message)
        return resized(labels, size, interpolation)

    def cut(self, image: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        """The same crop of both, and the same mirroring."""
        window = self.finishing.window(image.shape[1:], self.crop, random if self.phase == TRAIN else None)
        step = -1 if self.finishing.mirrors(random) else 1
        return [each[window][..., ::step] for each in (image, labels)]


@register("ImageSegData")
class ImageSegData(LabelMaps):
    """Images and their label maps, N x 1 x H x W. From DeepLab.

    A line has an image's path and then, by `label_type`, nothing, one class, or the path of a map. Images
    smaller than `crop_size` are padded with the mean, and their labels with `ignore_label`. A third top has
    each image's height and width before that, up to the crop's. Labels are resized by taking the nearest.
    """

    top_count = (1, 3)

    def open_listing(self) -> Listing:
        kind = self.param.label_type
        form = "a path", "a path and a class", "two paths"
        return Listing(self.source(), self.param.root_folder, self.context.folder, form[kind], 1 + bool(kind))

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        image, kind, ignored = self.image(index), self.param.label_type, self.param.ignore_label
        size = image.shape[1:]
        if kind == ImageDataParameter.PIXEL:
            labels = self.labels(index, size).astype(np.float32)
        else:
            labels = np.full((1, *size), self.listing.number(index, 1) if kind else ignored, np.float32)
        pads = [(0, 0), *((0, max(crop - side, 0)) for crop, side in zip(self.crop, size))]
        tops = self.cut(
            np.pad(self.finishing.centred(image), pads), np.pad(labels, pads, constant_values=ignored), random
        )
        return [*tops, np.minimum(size, tops[0].shape[1:]).reshape(1, 1, 2)]


@register("DenseImageData")
class DenseImageData(LabelMaps):
    """Images and their label maps, N x 1 x H x W, from a list with two paths on each line. From SegNet.

    Its own `mirror`, `crop_height` and `crop_width` act at random in both phases.
    """

    param_name = "dense_image_data_param"

    def setup(self) -> None:
        super().setup()
        if self.param.mean_file:
            raise self.error(
                f"{self.param_name}.mean_file", "mean_file has no effect here", "move it into transform_param"
            )

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        image = self.image(index)
        window = self.finishing.window(
            image.shape[1:], (self.param.crop_height, self.param.crop_width), random
        )
        step = -1 if self.param.mirror and random.random() < 0.5 else 1
        image, labels = (each[window][..., ::step] for each in (image, self.labels(index, image.shape[1:])))
        return self.cut(self.finishing.centred(image), labels, random)


def _lacks_normalize(spec: LayerParameter) -> bool:
    return not spec.image_data_param.HasField("normalize")


@variant("ImageLabelmapData", "s9xie/hed", possible=_lacks_normalize)
class EdgeMaps(LabelMaps):
    """Images and their edge maps, N x 1 x H x W, from a list with two paths on each line. A label is 1 from a
    grey of 128 up, and otherwise 0.
    """

    def targets(self, grey: np.ndarray) -> np.ndarray:
        return grey > 127

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        image = self.image(index)
        return self.cut(
            self.finishing.centred(image), self.targets(self.labels(index, image.shape[1:], "LINEAR")), random
        )


@variant("ImageLabelmapData", "yun-liu/RCF", possible=_lacks_normalize)
class DoubtedEdgeMaps(EdgeMaps):
    """As HED's, but a grey below 128 becomes its share of 255, which this fork's loss leaves out."""

    def targets(self, grey: np.ndarray) -> np.ndarray:
        return np.where(grey > 127, 1, grey / 255)


@variant("ImageLabelmapData", "Andrew-Qibin/caffe_dss", "Andrew-Qibin/DSS")
class SaliencyMaps(EdgeMaps):
    """As HED's with `normalize`. Without it, the labels are the greys."""

    def targets(self, grey: np.ndarray) -> np.ndarray:
        return super().targets(grey) if self.param.normalize else grey
