"""OpenCV's view of one layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minicaffe.blob import Blob
from minicaffe.dnn.failures import raises_opencv_errors
from minicaffe.errors import CaffeError, shape_text


class Layer:
    """A layer's `name`, `type` and parameters. That of id 0 stands for all the net's inputs."""

    preferableTarget = 0  # DNN_TARGET_CPU

    def __init__(
        self, name: str, type: str, params: Sequence[Blob], inputs: Sequence[str] | None = None
    ) -> None:
        self.name, self.type = name, type
        self._params, self._inputs = params, inputs

    def outputNameToIndex(self, outputName: str) -> int:
        """Of layer 0: the place of the net's input of this name, or -1. Other layers give 0."""
        if self._inputs is None:
            return 0
        return self._inputs.index(outputName) if outputName in self._inputs else -1

    @property
    def blobs(self) -> list[np.ndarray]:
        return [param.data.copy() for param in self._params]

    @blobs.setter
    @raises_opencv_errors
    def blobs(self, arrays: Sequence[np.ndarray]) -> None:
        """Axes of length 1 need not match, and parameters left off the end, such as a bias, become zero."""
        given = [np.shape(array) for array in arrays]
        wanted = [tuple(param.shape) for param in self._params]
        if list(map(_squeezed, given)) != list(map(_squeezed, wanted))[: len(given)]:
            found, needed = (", ".join(map(shape_text, shapes)) or "none" for shapes in (given, wanted))
            raise CaffeError(f"was given blobs of {found}, but its own are {needed}", layer=self.name)
        for i, param in enumerate(self._params):
            param.data[...] = np.reshape(arrays[i], wanted[i]) if i < len(arrays) else 0


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]
