"""One use of an MXNet operator: its attributes, its weights, and the means to say it in Caffe layers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.convert.mxnet.draft import Draft, Step, Value
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats.blobs import check_shape
from minicaffe.formats.mxnet import Node
from minicaffe.layers.base import Context
from minicaffe.layers.registry import layer_class
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter

Operator = Callable[["Call"], Value | list[Value]]

OPERATORS: dict[str, Operator] = {}
# Their second input is a label.
LABEL_READERS = {"Softmax", "SoftmaxOutput"} | {f"{k}RegressionOutput" for k in ("Linear", "Logistic", "MAE")}


def canonical(op: str) -> str:
    """One spelling for `_MulScalar` and `_mul_scalar`, `Convolution_v1` and `Convolution`, and the like."""
    if op == "Softmax":  # the old name of SoftmaxOutput, and not `softmax`
        return "softmaxoutput"
    return op.removesuffix("_v1").removeprefix("_contrib_").replace("_", "").lower()


def operator(*names: str) -> Callable[[Operator], Operator]:
    def add(convert: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(map(canonical, names), convert))
        return convert

    return add


def integers(text: str) -> list[int]:
    """`(3, 3)`, `[3,3]`, `(3L, 3L)`, `(3,)` or `3`."""
    return [int(item.removesuffix("L")) for item in re.findall(r"[^\s,()\[\]]+", text)]


def variable_shape(node: Node) -> Shape | None:
    """The shape that a variable was declared with, if all of it was."""
    sizes = tuple(map(int, re.findall(r"-?[0-9]{1,10}", node.attrs.get("__shape__", ""))))
    return sizes if sizes and min(sizes) > 0 else None


class Stored(NamedTuple):
    """A blob whose values come from the .params file, and are multiplied by `factor`."""

    variable: Node
    factor: float = 1


class Call:
    def __init__(
        self,
        draft: Draft,
        node: Node,
        sources: list[Node],
        arrays: Mapping[str, np.ndarray] | None,
        readers: Mapping[str, int],
        value: Callable[[int], Value],
    ) -> None:
        self.node, self.sources, self.op = node, sources, canonical(node.op)
        self._draft, self._arrays, self._readers, self._value = draft, arrays, readers, value
        self._steps: list[Step] = []

    def run(self, convert: Operator | None = None) -> list[Value]:
        """Add the operator's layers to the draft, and give its outputs."""
        try:
            result = (convert or OPERATORS[self.op])(self)
        except CaffeError as error:
            error.layer = self.node.name if error.layer is None else error.layer
            raise
        except (ValueError, ArithmeticError) as fault:  # a number that no such operator could have
            message = f"the attributes of {printable(self.node.op)} are not valid: {printable(str(fault))}"
            raise CaffeError(message, layer=self.node.name) from None
        results = result if isinstance(result, list) else [result]
        if self._steps:
            self._draft.adopt(self._steps, self.node.name, results)
        return results

    def unsupported(self, what: str) -> CaffeError:
        return CaffeError(f"{printable(self.node.op)} with {printable(what)} has no Caffe form")

    # Inputs and attributes. An attribute with no default is required.

    def source(self, index: int) -> Node:
        if index >= len(self.sources):
            raise CaffeError(f"{printable(self.node.op)} has {len(self.sources)} inputs, which is too few")
        return self.sources[index]

    def input(self, index: int = 0) -> Value:
        self.source(index)
        return self._value(index)

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(max(len(self.sources), 1))]

    def has(self, name: str) -> bool:
        return self.node.attrs.get(name, "None") not in ("None", "()", "[]")

    def text(self, name: str, default: object = None) -> str:
        if not self.has(name) and default is None:
            raise CaffeError(f"{printable(self.node.op)} lacks its attribute {quoted(name)}")
        return self.node.attrs[name] if self.has(name) else str(default)

    def flag(self, name: str, default: bool = False) -> bool:
        text = self.text(name, default).lower()
        if text not in ("true", "1", "false", "0"):
            raise ValueError(f"{name} must be True or False")
        return text in ("true", "1")

    def real(self, name: str, default: float | None = None) -> float:
        return float(self.text(name, default))

    def whole(self, name: str, default: int | None = None) -> int:
        return int(self.text(name, default).removesuffix("L"))

    def sizes(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        """A tuple, which must be as long as its default."""
        sizes = integers(self.text(name, default))
        if default and len(sizes) != len(default):
            raise ValueError(f"{name} needs {len(default)} values")
        return sizes

    def axis(self, axis: int, x: Value) -> int:
        if not -len(x.shape) <= axis < len(x.shape):
            raise ValueError(f"axis {axis} is out of range for an input of shape {shape_text(x.shape)}")
        return axis % len(x.shape)

    # Layers.

    def layer(self, kind: str, *bottoms: Value, blobs: Sequence[Stored | float] = (), **fields: Any) -> Value:
        """Add a layer with one top. Each of `blobs` is stored, or is a constant that is never trained."""
        return self.layers(kind, bottoms, 1, blobs, fields)[0]

    def layers(
        self,
        kind: str,
        bottoms: Sequence[Value],
        tops: int,
        blobs: Sequence[Stored | float],
        fields: dict[str, Any],
    ) -> list[Value]:
        spec = LayerParameter(type=kind, bottom=["input"] * len(bottoms), top=["output"] * tops, **fields)
        shapes = [bottom.shape for bottom in bottoms]
        try:
            layer = layer_class(kind)(spec, Context(TEST, static=True))
            result = layer.shapes(*shapes)
        except CaffeError as error:
            given = " and ".join(map(shape_text, shapes))
            raise CaffeError(f"as {kind}, on {given}: {error.message}", help="check --shape") from None
        batched = kind == "Input" or any(bottom.batched for bottom in bottoms)
        results = result if isinstance(result, list) else [result]
        step = Step(spec, bottoms, [Value(shape, batched) for shape in results])
        params = layer.params(*shapes)
        for shape in results + [param.shape for param in params]:
            check_shape(shape)
        for param, blob in zip(params, blobs, strict=True):
            if param.learned:
                spec.param.add(**self._learning(blob))
            if self._arrays is not None:
                step.arrays.append(self._array(blob, param.shape))
        while spec.param and not spec.param[-1].ListFields():
            del spec.param[-1]
        self._steps.append(step)
        return step.tops

    def weight(self, index: int, factor: float = 1) -> Stored:
        if self.source(index).op != "null":
            raise self.unsupported("a weight that another operator computes")
        return Stored(self.source(index), factor)

    def parameter(self, shape: Shape) -> Value:
        """This node, a stored variable, as a top."""
        return self.layer("Parameter", blobs=[Stored(self.node)], parameter_param={"shape": {"dim": shape}})

    def _learning(self, blob: Stored | float) -> dict[str, Any]:
        if not isinstance(blob, Stored):
            return {"lr_mult": 0, "decay_mult": 0}
        name, attrs = blob.variable.name, blob.variable.attrs
        decays = name.endswith(("weight", "gamma"))  # MXNet's optimizers go by the name too
        rate, decay = (attrs.get(f"__{key}__", attrs.get(key)) for key in ("lr_mult", "wd_mult"))
        multipliers = {"lr_mult": float(rate or 1), "decay_mult": float(decay or decays)}
        sharing = {"name": name} if self._readers[name] > 1 else {}
        return {key: value for key, value in multipliers.items() if value != 1} | sharing

    def _array(self, blob: Stored | float, shape: Shape) -> np.ndarray:
        if not isinstance(blob, Stored):
            return np.broadcast_to(np.float32(blob), shape)
        name = blob.variable.name
        if self._arrays is None or name not in self._arrays:
            raise CaffeError(
                f"the .params file has no array {quoted(name)}", help="it may be another model's"
            )
        array = self._arrays[name]
        if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
            message = (
                f"{quoted(name)} is {shape_text(array.shape)}, but the input calls for {shape_text(shape)}"
            )
            raise CaffeError(message, help="give the --shape that the model was trained with")
        return (array if blob.factor == 1 else array * np.float32(blob.factor)).reshape(shape)

    def stored_size(self, blob: Stored) -> int | None:
        """How many values a blob has, if the files say."""
        if self._arrays is not None and blob.variable.name in self._arrays:
            return self._arrays[blob.variable.name].size
        shape = variable_shape(blob.variable)
        return math.prod(shape) if shape else None

    # Small compositions that several operators use.

    def power(self, x: Value, **settings: float) -> Value:
        """(shift + scale * x) ^ power"""
        return self.layer("Power", x, power_param=settings)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` in a given shape. If axis 0 is unchanged, it will follow the batch size."""
        if tuple(shape) == x.shape:
            return x
        dims = [0, *shape[1:]] if x.batched and shape and tuple(shape[:1]) == x.shape[:1] else shape
        return self.layer("Reshape", x, reshape_param={"shape": {"dim": dims}})

    def cut(self, x: Value, axis: int, start: int, stop: int) -> Value:
        """`x` from `start` up to `stop` along an axis."""
        if not 0 <= start < stop <= x.shape[axis]:
            raise ValueError(f"{start}:{stop} is not within axis {axis} of {shape_text(x.shape)}")
        points = [point for point in (start, stop) if 0 < point < x.shape[axis]]
        if not points:
            return x
        slicing = {"slice_param": {"axis": axis, "slice_point": points}}
        return self.layers("Slice", [x], len(points) + 1, (), slicing)[start > 0]

    def tile(self, x: Value, axis: int, count: int) -> Value:
        return x if count == 1 else self.layer("Tile", x, tile_param={"axis": axis, "tiles": count})

    def broadcast(self, kind: str, a: Value, b: Value) -> Value:
        """The sum ("Bias") or the product ("Scale") of two values, with NumPy's broadcasting."""
        if a.shape == b.shape and a.batched == b.batched:
            return self.layer(
                "Eltwise", a, b, eltwise_param={"operation": "SUM" if kind == "Bias" else "PROD"}
            )
        full = np.broadcast_shapes(a.shape, b.shape)
        large, small = sorted((a, b), key=lambda value: (value.shape != full, not value.batched))
        if large.shape != full:
            raise self.unsupported(f"operands of {shape_text(a.shape)} and {shape_text(b.shape)}")
        padded = (1,) * (len(full) - len(small.shape)) + small.shape
        # Caffe's operand covers a run of axes in full. At batch 1, only its origin tells if axis 0 is one.
        has_batch = small.batched and len(small.shape) == len(full) and padded[0] == full[0]
        real = [axis for axis, size in enumerate(padded) if size != 1 or (axis == 0 and has_batch)]
        start, stop = (real[0], real[-1] + 1) if real else (0, 0)
        small = self.reshape(small, padded[start:stop])
        for axis in range(start, stop):
            small = self.tile(small, axis - start, full[axis] // padded[axis])
        fields: dict[str, Any] = {f"{kind.lower()}_param": {"axis": start}}
        return self.layer(kind, large, small, **fields)
