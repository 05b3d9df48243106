"""Layers that users write in Python, against pycaffe's mutable blobs."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.blob import Blob
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.layers import base
from minicaffe.layers.base import MANY, Context, Param, Run
from minicaffe.layers.forks.proposal import Proposal
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter

FLOAT = np.dtype(np.float32)


class BlobVec(list[Blob]):
    def add_blob(self, *dims: int) -> None:
        """Add a learned blob of zeros."""
        self.append(Blob.blank((0,), FLOAT, direct=True))
        self[-1].reshape(*dims)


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
        self.bottom = [Blob.blank((0,), FLOAT) for _ in self.spec.bottom]
        in_place = dict(zip(self.spec.bottom, self.bottom))
        self.top = [in_place.get(name) or Blob.blank((0,), FLOAT) for name in self.spec.top]

    def shapes(self, *bottoms: Shape) -> list[Any]:
        if self.context.static:
            return [None] * len(self.top)
        for blob, shape in zip(self.bottom, bottoms):
            blob.reshape(*shape)
        if self.script is None:
            self.script = script = _user_class(self.spec)(self.spec)
            script.param_str, script.phase = self.spec.python_param.param_str, self.phase
            script.param_str_ = script.param_str  # as the fork of Fast R-CNN spells it
            vars(script).setdefault("blobs", BlobVec())
            script.setup(self.bottom, self.top)
        self.script.reshape(self.bottom, self.top)
        return [blob.shape for blob in self.top]

    def params(self, *bottoms: Shape) -> list[Param]:
        if self.script is None:
            return [Param((0,))] * len(self.spec.param)
        return [Param(blob.shape) for blob in self.script.blobs]

    def forward(self, run: Run, *inputs: np.ndarray) -> tuple[list[np.ndarray], None]:
        for blob, values in zip(self.bottom, inputs):
            blob.reshape(*values.shape)
            blob.data_slot.write(values)
        self.script.reshape(self.bottom, self.top)
        self.script.forward(self.bottom, self.top)
        return [blob.data_slot.copy() for blob in self.top], None

    def backward(self, run: Run, saved: None, *top_diffs: np.ndarray) -> list[np.ndarray | None]:
        """The user's class writes its parameters' diffs itself, since those blobs are the net's."""
        for blob, values in zip(self.top, top_diffs):
            blob.diff_slot.write(values)
        flags = list(run.needs[: len(self.bottom)])
        self.script.backward(self.top, flags, self.bottom)
        return [blob.diff_slot.copy() if flag else None for blob, flag in zip(self.bottom, flags)]

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        return [spec.python_param.layer]
