"""Layers that users write in Python, against pycaffe's mutable blobs."""

from __future__ import annotations

import contextlib
import enum
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.blob import Blob, BlobVec
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.layers import base
from minicaffe.layers.base import MANY, Context, Param, Run
from minicaffe.layers.forks.proposal import Proposal
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter

FLOAT = np.dtype(np.float32)
UNSIZED = (0,)  # the shape of a top until the layer gives it one


class Phase(enum.IntEnum):
    """BVLC's layers compare their phase with a number, and Faster R-CNN's look settings up by its name."""

    TRAIN = TRAIN
    TEST = TEST

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name if spec[-1:] in ("", "s") else self.value, spec)


class Layer:
    """The base of a Python layer. `param_str`, `phase` and `blobs` are set before `setup` is called."""

    type = "Python"
    param_str: str
    phase: int
    blobs: BlobVec

    def __init__(self, param: LayerParameter | None = None) -> None:
        self.blobs = BlobVec()

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once. It may add parameters, with `self.blobs.add_blob(*dims)`."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Size the tops. Called after `setup`, before every `forward`, and by `net.reshape()`."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Write the data of the tops."""
        raise CaffeError(f"class {self.__class__.__name__} has no forward method")

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        """Write the diff of each bottom whose flag is true, and add to those of `self.blobs`."""
        if any(propagate_down):
            cure = "define it; `pass` stops the gradient here"
            raise CaffeError(f"class {self.__class__.__name__} has no backward method", help=cure)


def is_proposal(spec: LayerParameter) -> bool:
    """Whether this is Faster R-CNN's proposal layer, for which there is a built-in one."""
    named = spec.python_param.module, spec.python_param.layer
    return named == ("rpn.proposal_layer", "ProposalLayer") and len(spec.bottom) == 3


def _user_class(spec: LayerParameter) -> Any:
    name, wanted = spec.python_param.module, spec.python_param.layer
    if not name or name.startswith("."):
        cure = 'add python_param { module: "my_layers" layer: "MyLayer" }'
        raise CaffeError("a Python layer needs the name of its module", help=cure, field=("python_param",))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something that it imports
            raise
        if is_proposal(spec):
            return Proposal
        cure = "put the folder that holds it on PYTHONPATH"
        raise CaffeError(
            f"there is no module {quoted(name)}", help=cure, field=("python_param", "module")
        ) from None
    found = getattr(module, wanted, None)
    if not (isinstance(found, type) and issubclass(found, Layer | base.Layer)):
        message = f"module {quoted(name)} has no class {quoted(wanted)} that derives from caffe.Layer"
        raise CaffeError(message, help=did_you_mean(wanted, dir(module)), field=("python_param", "layer"))
    return found


@register("Python")
class Python(base.Layer):
    """Runs the class `layer` of the module `module`, a subclass of `caffe.Layer`, which can read `param_str`.

    Building the net imports that module. Commands that only inspect a net never do, so they do not know
    this layer's shapes. If `rpn.proposal_layer` is absent, Proposal stands in for it.
    """

    bottom_count = top_count = (0, MANY)
    on_host = True
    top_fills: Sequence[Any] = ()  # what `setup` wrote may be an array

    def __new__(cls, spec: LayerParameter, context: Context) -> Any:
        if context.static:
            with contextlib.suppress(CaffeError):  # the user's module may take settings that ours does not
                if is_proposal(spec):
                    return Proposal(spec, context)
        elif issubclass(found := _user_class(spec), base.Layer):
            return found(spec, context)
        return super().__new__(cls)

    def setup(self) -> None:
        # The user's class has blobs of its own, so that the net's values stay values.
        self.bottom = [Blob.blank(UNSIZED, FLOAT) for _ in self.spec.bottom]
        in_place = dict(zip(self.spec.bottom, self.bottom))
        self.top = [in_place.get(name) or Blob.blank(UNSIZED, FLOAT) for name in self.spec.top]
        # The engine replaces this. For each bottom and then each top, it gives what the net's blob holds
        # if a script may have changed that since the layer last saw it, and otherwise None.
        self.edits: Callable[[], Sequence[np.ndarray | None]] = lambda: ()
        self.bottom_fills: Sequence[Any] = ()  # what the bottoms hold while the net is built, if not zero
        self._weighted: list[Shape | None] = [None] * len(self.top)  # the shape that each loss weight fills

    @property
    def unsized_tops(self) -> list[int]:
        return [place for place, blob in enumerate(self.top) if self.script and blob.shape == UNSIZED]

    def unsized_error(self, place: int) -> CaffeError:
        message = f"the reshape method of {self.spec.python_param.layer} leaves top {place} with no size"
        return self.error(f"top.{place}", message, f"call top[{place}].reshape(...) there, or in setup")

    def shapes(self, *bottoms: Shape) -> list[Any]:
        if self.context.static:
            return [None] * len(self.top)
        self._take_edits()
        for blob, shape in zip(self.bottom, bottoms):
            blob.reshape(*shape)
        if self.script is not None:
            self._reshape()
            return [blob.shape for blob in self.top]
        for blob, values in zip(self.bottom, self.bottom_fills):
            if np.shape(values) in ((), blob.shape):
                blob.data[...] = values
        self.script = script = _user_class(self.spec)(self.spec)
        script.param_str, script.phase = self.spec.python_param.param_str, Phase(self.phase)
        script.param_str_ = script.param_str  # as the fork of Fast R-CNN spells it
        vars(script).setdefault("blobs", BlobVec())
        script.setup(self.bottom, self.top)
        self._reshape()
        self.top_fills = [blob.data.copy() if blob.data.any() else 0.0 for blob in self.top]
        return [blob.shape for blob in self.top]

    def _reshape(self) -> None:
        self.script.reshape(self.bottom, self.top)
        for place, (blob, weight) in enumerate(zip(self.top, self.spec.loss_weight)):
            if weight and blob.shape != self._weighted[place]:
                blob.diff[...], self._weighted[place] = weight, blob.shape

    def _take_edits(self, first: int = 0) -> None:
        for blob, values in list(zip([*self.bottom, *self.top], self.edits()))[first:]:
            if values is not None:
                _assign(blob, values)

    def params(self, *bottoms: Shape) -> list[Param]:
        if self.script is None:
            return [Param((0,))] * len(self.spec.param)
        return [Param(blob.shape) for blob in self.script.blobs]

    def forward(self, run: Run, *inputs: np.ndarray) -> tuple[list[np.ndarray], None]:
        self._take_edits(len(self.bottom))
        for blob, values in zip(self.bottom, inputs):
            _assign(blob, values)
        self._reshape()
        self.script.forward(self.bottom, self.top)
        for place in self.unsized_tops:
            if any(self.spec.loss_weight[place : place + 1]):  # the loss would read 0
                raise self.unsized_error(place)
        return [blob.data.copy() for blob in self.top], None

    def backward(self, run: Run, saved: None, *top_diffs: np.ndarray) -> list[np.ndarray | None]:
        """The user's class writes its parameters' diffs itself, since those blobs are the net's."""
        self._take_edits()
        for blob, values in zip(self.top, top_diffs):
            blob.diff[...] = values
        flags = list(run.needs[: len(self.bottom)])
        self.script.backward(self.top, flags, self.bottom)
        return [blob.diff.copy() if flag else None for blob, flag in zip(self.bottom, flags)]

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        return [spec.python_param.layer]


def _assign(blob: Blob, values: np.ndarray) -> None:
    blob.reshape(*values.shape)
    blob.data[...] = values
