"""Layers that scripts register with OpenCV: classes with `getMemoryShapes` and `forward`."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import shape_text
from minicaffe.layers.base import MANY, Layer, Param, Run

Factory = Callable[[dict[str, Any], Sequence[np.ndarray]], Any]

_factories: dict[str, list[Factory]] = {}


def registerLayer(type: str, layerClass: Factory) -> None:
    """As `cv2.dnn_registerLayer`: make layers of this type with `layerClass(params, blobs)`."""
    if not callable(layerClass):
        raise TypeError("the layer's class must be callable")
    _factories.setdefault(type, []).append(layerClass)


def unregisterLayer(type: str) -> None:
    """Undo the latest `registerLayer` of this type."""
    del _factories.get(type, [])[-1:]


def registered(type: str) -> Factory | None:
    return next(reversed(_factories.get(type, [])), None)


def registered_with_opencv(type: str) -> Factory | None:
    """The class given to OpenCV's own `dnn_registerLayer`, before or without `install`.

    OpenCV does not tell, so it is asked to make such a layer, and is watched for the constructor that it
    calls. That happens on a thread of its own, which leaves the caller's profiler alone.
    """
    cv2: Any = sys.modules.get("cv2")
    classes: list[Any] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            classes.append(frame.f_locals[frame.f_code.co_varnames[0]].__class__)

    def make() -> None:
        with contextlib.suppress(Exception):  # there is no such type, or its constructor wants its settings
            net = cv2.dnn.Net()
            number = net.addLayer("probe", type, cv2.CV_32F, {})
            sys.setprofile(note)
            net.getLayer(number)

    if cv2:
        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
    return next((cls for cls in classes if hasattr(cls, "getMemoryShapes")), None)


class Instance(NamedTuple):
    type: str
    script: Any  # of the user's class
    blobs: list[Shape]


_instances: ContextVar[Sequence[Instance]] = ContextVar("instances")


@contextlib.contextmanager
def offering(instances: Sequence[Instance]) -> Iterator[None]:
    """While a net is built, a layer written as `definition(n)` runs `instances[n]`."""
    token = _instances.set(instances)
    try:
        yield
    finally:
        _instances.reset(token)


def definition(number: int) -> str:
    return f'type: "Python" python_param {{ module: "{__name__}" layer: "Custom" param_str: "{number}" }}'


class Custom(Layer):
    """Runs an instance of a registered class. It keeps the blobs that it was made with."""

    bottom_count, top_count = (0, MANY), (1, MANY)
    on_host = True

    def setup(self) -> None:
        self.instance = _instances.get()[int(self.spec.python_param.param_str)]

    def params(self, *bottoms: Shape) -> list[Param]:
        return [Param(shape, learned=False) for shape in self.instance.blobs]

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        tops = self.instance.script.getMemoryShapes([list(shape) for shape in bottoms])
        return [tuple(map(int, shape)) for shape in tops]

    def forward(self, run: Run, *inputs: np.ndarray) -> tuple[list[np.ndarray], None]:
        bottoms = tuple(np.array(x, order="C") for x in inputs[: len(self.spec.bottom)])
        wanted = self.shapes(*(x.shape for x in bottoms))  # again, since classes note their sizes there
        tops = [np.array(top, np.float32) for top in self.instance.script.forward(bottoms)]
        if [top.shape for top in tops] != wanted:
            found, promised = (", ".join(map(shape_text, x)) for x in ([top.shape for top in tops], wanted))
            raise self.error(
                "type", f"its forward gave {found or 'nothing'}, but getMemoryShapes gave {promised}"
            )
        return tops, None
