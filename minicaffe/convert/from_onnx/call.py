"""One use of an ONNX operator: its attributes, its inputs, and the means to say it in Caffe layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minicaffe.backends.ops import Shape
from minicaffe.convert import runtime
from minicaffe.convert.builder import Builder, Learned
from minicaffe.convert.draft import Value
from minicaffe.convert.windows import Widths
from minicaffe.errors import quoted, shape_text


class Tensor(NamedTuple):
    """A value with a Transpose put off: axis i of the tensor is axis `order[i]` of the value.

    Channels-last models transpose around every convolution, and this way those pairs cancel.
    """

    value: Value
    order: tuple[int, ...]

    @classmethod
    def of(cls, value: Value) -> Tensor:
        return cls(value, tuple(range(len(value.shape))))

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[axis] for axis in self.order)

    def like(self, value: Value) -> Tensor:
        return Tensor(value, self.order)


Operand = Tensor | np.ndarray  # an array is a constant
Result = Operand | Value
Operator = Callable[["Call"], Result | list[Any]]
OPERATORS: dict[str, Operator] = {}
REQUIRED: Any = object()


def operator(*names: str) -> Callable[[Operator], Operator]:
    def add(convert: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, convert))
        return convert

    return add


@dataclass
class Scope:
    """What the operators so far have made."""

    model: onnx.ModelProto
    opset: int
    operands: dict[str, Operand] = field(default_factory=dict)
    readers: Counter[str] = field(default_factory=Counter)
    makers: dict[str, str] = field(default_factory=dict)  # the operator of each name
    permuted: dict[tuple[Value, Shape], Value] = field(default_factory=dict)
    padded: dict[Value, tuple[Value, Widths]] = field(default_factory=dict)  # with zeros, and from what
    dequantizers: Counter[str] = field(
        default_factory=Counter
    )  # those of `readers` that are DequantizeLinear
    roundings: dict[str, Tensor] = field(default_factory=dict)  # the Quantize layer of each QuantizeLinear
    grids: dict[str, tuple[float, int]] = field(default_factory=dict)  # of integers that are held dequantized

    def evaluate(self, node: onnx.NodeProto, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """What ONNX Runtime makes of one node."""
        given = {name: np.asarray(x) for name, x in zip(node.input, inputs) if name and x is not None}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", declared, outputs)
        model = helper.make_model(
            graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version
        )
        found = next(runtime.run(model, [given], threads=1))
        return [found.get(name, np.empty(0)) for name in node.output]


class Call(Builder):
    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        super().__init__(node.op_type)
        self.scope, self.node, self.opset = scope, node, scope.opset
        self.operands = [scope.operands[name] if name else None for name in node.input]
        self._attributes = {attribute.name: attribute for attribute in node.attribute}

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        """An attribute."""
        if name not in self._attributes:
            if default is REQUIRED:
                raise ValueError(f"it lacks its attribute {quoted(name)}")
            return default
        value = helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def operand(self, index: int = 0) -> Operand:
        if index >= len(self.operands) or (operand := self.operands[index]) is None:
            raise ValueError(f"it lacks input {index}")
        return operand

    def constant(self, index: int) -> np.ndarray:
        if isinstance(operand := self.operand(index), Tensor):
            raise self.unsupported(f"an input {index} that depends on the model's input")
        return operand

    def setting(self, index: int, name: str, default: Any = REQUIRED) -> Any:
        """What was an attribute in old opsets, and is a constant input in new ones."""
        return self.constant(index).tolist() if self.has(index) else self.get(name, default)

    def weight(self, index: int, array: np.ndarray | None = None) -> Learned:
        """An input as a blob, or `array`, which is made from it."""
        name, stored = self.node.input[index], self.constant(index)
        # Exporters merge equal constants, so two layers with one vector of zeros do not mean to share it.
        shared = array is None and self.scope.readers[name] > 1 and stored.ndim > 1 and np.ptp(stored) > 0
        return Learned(stored if array is None else array, name if shared else "")

    def tensor(self, index: int = 0) -> Tensor:
        operand = self.operand(index)
        return operand if isinstance(operand, Tensor) else Tensor.of(self.parameter(operand))

    def input(self, index: int = 0) -> Value:
        return self.plain(self.tensor(index))

    def plain(self, x: Tensor) -> Value:
        """The value with its axes in ONNX's order."""
        if (x.value, x.order) not in self.scope.permuted:
            self.scope.permuted[x.value, x.order] = self.permute(x.value, x.order)
        return self.scope.permuted[x.value, x.order]

    def arranged(self, x: Operand, order: Shape) -> Any:
        """`x`, with axes added in front if it has too few, laid out as a tensor of that `order` is."""
        full, inverse = (1,) * (len(order) - len(x.shape)) + x.shape, np.argsort(order).tolist()
        if isinstance(x, np.ndarray):
            return x.reshape(full).transpose(inverse)
        if len(x.shape) < len(order):
            x = Tensor.of(self.reshape(self.plain(x), full))
        return self.plain(Tensor(x.value, tuple(x.order[axis] for axis in inverse)))

    def axis(self, axis: int, x: Operand | Value, extra: int = 0) -> int:
        rank = len(x.shape) + extra
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for an input of shape {shape_text(x.shape)}")
        return axis % rank
