"""Sources that read no file: MemoryData and DummyData."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from minicaffe import ranks
from minicaffe.backends.ops import Shape
from minicaffe.data.order import BATCH, generator
from minicaffe.errors import CaffeError, shape_text
from minicaffe.layers.base import Run, Source
from minicaffe.layers.fillers import fill
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter

T = TypeVar("T")


@register("MemoryData")
class MemoryData(Source):
    """Consecutive batches of the arrays given to `net.set_input_arrays`, round and round."""

    top_count = (2, 2)

    def setup(self) -> None:
        param = self.spec.memory_data_param
        self.batch_size, self.item = param.batch_size, (param.channels, param.height, param.width)
        if not (self.batch_size and all(self.item)):
            raise self.error(
                "memory_data_param", "batch_size, channels, height and width must all be at least 1"
            )
        if self.spec.transform_param.ListFields():
            self.warn(
                "transform_param", "MemoryData does not transform its arrays", "transform them yourself"
            )
        self.arrays: tuple[np.ndarray, np.ndarray] | None = None
        self.first_pass: int | None = None  # on these arrays; a restore may yet change the count

    def set_arrays(self, data: np.ndarray, labels: np.ndarray) -> None:
        """Start on these arrays. They are not copied, so later changes to them are seen."""
        for name, array in (("data", data), ("labels", labels)):
            if not (isinstance(array, np.ndarray) and array.dtype == np.float32 and array.flags.c_contiguous):
                raise self._refusal(
                    f"{name} must be C-contiguous float32", "use np.ascontiguousarray(x, np.float32)"
                )
        if data.shape[1:] != self.item:
            raise self._refusal(f"data must be Nx{shape_text(self.item)}, not {shape_text(data.shape)}")
        if labels.shape not in ((len(data),), (len(data), 1, 1, 1)):
            raise self._refusal(
                f"labels must be {len(data)} or {len(data)}x1x1x1, not {shape_text(labels.shape)}"
            )
        if not len(data) or len(data) % self.batch_size:
            raise self._refusal(
                f"the number of items, {len(data)}, must be a multiple of batch_size {self.batch_size}"
            )
        self.arrays, self.first_pass = (data, labels.reshape(-1, 1, 1, 1)), None

    def _refusal(self, message: str, help: str | None = None) -> CaffeError:
        return CaffeError(message, help=help, layer=self.spec.name)

    def shapes(self, *_: Shape) -> list[Shape]:
        return [(self.batch_size, *self.item), (self.batch_size,)]

    def forward(self, run: Run) -> tuple[list[np.ndarray], None]:
        if self.arrays is None:
            raise self._refusal("MemoryData has no arrays", "call net.set_input_arrays(data, labels) first")
        if self.first_pass is None:
            self.first_pass = run.count
        start = (run.count - self.first_pass) * self.batch_size % len(self.arrays[0])
        return [array[start : start + self.batch_size].copy() for array in self.arrays], None


@register("DummyData")
class DummyData(Source):
    """Tops made by fillers. Constant ones are filled once, so what is written to them stays."""

    keeps_tops = True
    seeded = True

    def setup(self) -> None:
        param = self.spec.dummy_data_param
        legacy = ("num", "channels", "height", "width")
        if not any(getattr(param, name) for name in legacy):
            self.top_shapes = [tuple(shape.dim) for shape in self._for_each_top("shape", param.shape)]
        elif param.shape:
            raise self.error(
                "dummy_data_param.shape", "give shape, or num, channels, height and width, not both"
            )
        else:
            self.top_shapes = list(zip(*(self._for_each_top(name, getattr(param, name)) for name in legacy)))
        if any(size < 0 for shape in self.top_shapes for size in shape):
            raise self.error("dummy_data_param.shape", "a dim cannot be negative")
        self.fillers = self._for_each_top("data_filler", param.data_filler or [FillerParameter()])
        self.top_fills = [filler.value if filler.type == "constant" else 0 for filler in self.fillers]

    def _for_each_top(self, name: str, values: Sequence[T]) -> list[T]:
        tops = len(self.spec.top)
        if len(values) not in (1, tops):
            message = (
                f"{name} is given {len(values)} times: give it once, or once for each of the {tops} tops"
            )
            raise self.error(f"dummy_data_param.{name}", message)
        return list(values) * (tops // len(values))

    def shapes(self, *_: Shape) -> list[Shape]:
        return self.top_shapes

    def forward(self, run: Run) -> tuple[list[np.ndarray | None], None]:
        random = generator(self.context.seed, BATCH, run.count * ranks.solver_count() + ranks.solver_rank())
        tops = [
            None if filler.type == "constant" else fill(filler, shape, random, is_data=True)
            for filler, shape in zip(self.fillers, self.top_shapes)
        ]
        return tops, None
