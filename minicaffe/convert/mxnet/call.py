"""One use of an MXNet operator: its attributes, its weights, and the means to say it in Caffe layers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.convert.builder import Builder
from minicaffe.convert.draft import Draft, Value
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats.mxnet import Node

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


class Call(Builder):
    shape_cure = "check --shape"

    def __init__(
        self,
        draft: Draft,
        node: Node,
        sources: list[Node],
        arrays: Mapping[str, np.ndarray] | None,
        readers: Mapping[str, int],
        value: Callable[[int], Value],
    ) -> None:
        super().__init__(node.op)
        self.node, self.sources, self.op = node, sources, canonical(node.op)
        self._draft, self._arrays, self._readers, self._value = draft, arrays, readers, value
        self.has_weights = arrays is not None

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
        if self.steps:
            self._draft.adopt(self.steps, self.node.name, results)
        return results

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

    # Weights.

    def weight(self, index: int, factor: float = 1) -> Stored:
        if self.source(index).op != "null":
            raise self.unsupported("a weight that another operator computes")
        return Stored(self.source(index), factor)

    def variable(self, shape: Shape) -> Value:
        """This node, a stored variable, as a top."""
        return self.layer("Parameter", blobs=[Stored(self.node)], parameter_param={"shape": {"dim": shape}})

    def learning(self, blob: Any) -> dict[str, Any]:
        if not isinstance(blob, Stored):
            return super().learning(blob)
        name, attrs = blob.variable.name, blob.variable.attrs
        decays = name.endswith(("weight", "gamma"))  # MXNet's optimizers go by the name too
        rate, decay = (attrs.get(f"__{key}__", attrs.get(key)) for key in ("lr_mult", "wd_mult"))
        multipliers = {"lr_mult": float(rate or 1), "decay_mult": float(decay or decays)}
        sharing = {"name": name} if self._readers[name] > 1 else {}
        return {key: value for key, value in multipliers.items() if value != 1} | sharing

    def array(self, blob: Any, shape: Shape) -> np.ndarray:
        if not isinstance(blob, Stored):
            return super().array(blob, shape)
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
