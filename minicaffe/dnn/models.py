"""OpenCV's classes that take a picture and give an answer. They use OpenCV, of any version, to resize it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from minicaffe.dnn.failures import raises_opencv_errors
from minicaffe.dnn.net import Arrays, Net
from minicaffe.dnn.reading import readNet
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.paths import PathLike

Scalar = float | Sequence[float] | np.ndarray  # one value, or one for each channel
IMAGE_SCALE = 1.6  # that OpenCV tells Faster R-CNN its pictures were enlarged by


class Model:
    """A net with its preprocessing: `Model(model, config)` as for `readNet`, or `Model(network)`."""

    def __init__(
        self, model: PathLike | Net = "", config: PathLike = "", *, network: Net | None = None
    ) -> None:
        self._net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._outputs: Sequence[str] | None = None
        self._size: Sequence[int] | None = None  # None: the net's own
        self._scale: Scalar = 1.0
        self._mean: Scalar = 0.0
        self._swap = self._crop = False

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Sequence[int] = (0, 0),
        mean: Scalar = 0.0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self._scale, self._size, self._mean, self._swap, self._crop = scale, size, mean, swapRB, crop

    def setInputSize(self, size: Any = None, height: int | None = None, *, width: int | None = None) -> Self:
        """`setInputSize((width, height))`, or `setInputSize(width, height)`."""
        self._size = size if height is None else (width or size, height)
        return self

    def setInputMean(self, mean: Scalar) -> Self:
        self._mean = mean
        return self

    def setInputScale(self, scale: Scalar) -> Self:
        self._scale = scale
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = crop
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap = swapRB
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = list(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        return self

    @raises_opencv_errors
    def predict(self, frame: Any, outs: Any = None) -> Arrays:
        """The net's outputs for one picture."""
        try:
            import cv2
        except ModuleNotFoundError:
            raise CaffeError("a Model needs OpenCV", help="pip install opencv-python-headless") from None

        width, height = self._input_size()
        blob = cv2.dnn.blobFromImage(_pixels(frame), 1, (width, height), self._mean, self._swap, self._crop)  # type: ignore[arg-type]
        scale = np.atleast_1d(np.asarray(self._scale, np.float32))
        scale = np.pad(scale, (0, 4))[: blob.shape[1]] if scale[1:].any() else scale[:1]
        self._net.setInput(blob * scale[:, None, None])
        if self._takes_image_info:
            self._net.setInput(np.array([[height, width, IMAGE_SCALE]]), "im_info")
        return self._net.forward(self._outputs or self._net.getUnconnectedOutLayersNames())

    def _input_size(self) -> tuple[int, int]:
        shape = next(iter(self._net.declared_shapes().values()), ())
        size = self._size if self._size is not None else shape[:1:-1] if len(shape) == 4 else ()
        if len(size) != 2 or min(size) < 1:
            raise CaffeError("the input's size is not known", help="call setInputSize")
        return int(size[0]), int(size[1])

    @property
    def _takes_image_info(self) -> bool:
        return self._net.getLayer(0).outputNameToIndex("im_info") != -1

    def _only_output(self, frame: Any) -> np.ndarray:
        outputs = self.predict(frame)
        if len(outputs) != 1:
            raise CaffeError(f"the net has {len(outputs)} outputs", help="choose one with setOutputNames")
        return outputs[0]


def _pixels(frame: Any) -> np.ndarray:
    if frame is None:
        raise CaffeError("the picture is None", help="cv2.imread gives that for a file that it cannot read")
    return np.asarray(frame.get() if type(frame).__name__ == "UMat" else frame)


class ClassificationModel(Model):
    """Gives a picture's best class."""

    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._applies_softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    @raises_opencv_errors
    def classify(self, frame: Any) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        return best, float(1 / np.exp(scores - scores[best]).sum() if self._applies_softmax else scores[best])


class SegmentationModel(Model):
    """Gives the class of each pixel."""

    @raises_opencv_errors
    def segment(self, frame: Any, mask: Any = None) -> np.ndarray:
        """Each pixel's class, at the size of the net's first output. They are bytes, if 256 classes allow."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4:
            raise CaffeError(f"the net gives {shape_text(scores.shape)}, which is not a map of each class")
        return scores[0].argmax(0).astype(np.min_scalar_type(scores.shape[1] - 1))


class KeypointsModel(Model):
    """Gives the places of a picture's key points."""

    @raises_opencv_errors
    def estimate(self, frame: Any, thresh: float = 0.5) -> Any:
        """Each point's x and y in the frame, or -1 and -1. Of heat maps, the last is the background's."""
        output = self._only_output(frame)
        if output.ndim == 3 and output.shape[2] >= 2:
            return output[0, :, :2].copy()
        if output.ndim != 4:
            raise CaffeError(
                f"the net gives {shape_text(output.shape)}, which is neither heat maps nor points"
            )
        size = output.shape[2:]
        maps = output[0].reshape(output.shape[1], -1)[:-1]
        steps = np.array(_pixels(frame).shape[:2], np.float32) / np.array(size, np.float32)
        points = np.stack(np.unravel_index(maps.argmax(1), size), 1).astype(np.float32) * steps
        return _listed(np.where(maps.max(1)[:, None] > thresh, points[:, ::-1], -1))


class DetectionModel(Model):
    """Gives the boxes of a net that ends in DetectionOutput."""

    _nms_across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._nms_across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._nms_across_classes

    @raises_opencv_errors
    def detect(
        self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """The classes, scores and boxes (left, top, width, height) of a net that ends in DetectionOutput.

        That layer has suppressed overlaps already, so as in OpenCV, `nmsThreshold` changes nothing.
        """
        last = self._net.getLayer(len(self._net.getLayerNames()))
        if last.type != "DetectionOutput":
            raise CaffeError(
                f"the last layer is of type {quoted(last.type)}, where DetectionOutput is needed"
            )
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        size = np.array(
            self._input_size() if self._takes_image_info else _pixels(frame).shape[1::-1], np.int32
        )
        corners = rows[:, 3:].astype(np.int32)
        are_fractions = (corners[:, 2:] - corners[:, :2] < 2).any(1)  # as pixels, they would enclose nothing
        corners[are_fractions] = rows[are_fractions, 3:] * np.tile(size, 2).astype(np.float32)
        origins = corners[:, :2].clip(0, size - 1)
        sides = (corners[:, 2:] - corners[:, :2] + 1).clip(1, size - origins)
        return _listed(rows[:, 1].astype(np.int32)), _listed(rows[:, 2]), _listed(np.hstack([origins, sides]))


def _listed(values: np.ndarray) -> Any:
    """OpenCV gives an empty list as a tuple."""
    return np.ascontiguousarray(values) if len(values) else ()
