"""The program: a list of operations on values that are each assigned once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.epilogue import BFLOAT16, NOTHING, Epilogue
from minicaffe.backends.ops import Shape, Window
from minicaffe.trees import BRANCHES, leaves

# Ops that run for their effect. The last three write where their first arguments lie, if the back end can.
EFFECTS = frozenset({"check", "tick", "assign", "accumulate", "update"})
WRITES = frozenset({"assign", "accumulate", "update"})


class Address(NamedTuple):
    """Where an array is stored between programs."""

    kind: str  # one of the names below
    index: int = 0  # type: ignore[assignment]  # of a blob or a node
    part: int = 0  # which of the node's parameters or states


DATA, DIFF = "data", "diff"
PARAM, PARAM_DIFF, HISTORY, SECOND_HISTORY = "param", "param_diff", "history", "second_history"
STATE, KEYS, LOSS, RATES, NORM = "state", "keys", "loss", "rates", "norm"


class Value:
    """An array that is not known yet. Two values are the same only if they are one object."""

    __slots__ = ("__weakref__", "address", "dtype", "params", "shape")

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        address: Address | None = None,
        params: frozenset[Address] | None = None,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.address = address  # of an input
        self.params = params  # if it is made from parameters alone: which

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Origin(NamedTuple):
    """The layer that an op comes from."""

    node: int
    name: str
    is_backward: bool = False
    allows_bfloat16: bool = False


class Op:
    """`outputs = kind(*args)`. A kind is a method of `Ops`, or one that `interpreter.py` defines.

    Only programs for the CPU have an `epilogue`.
    """

    __slots__ = ("__weakref__", "args", "epilogue", "inputs", "is_flat", "kind", "origin", "outputs")

    def __init__(
        self,
        kind: str,
        args: tuple[Any, ...],
        outputs: tuple[Value, ...],
        origin: Origin,
        epilogue: Epilogue = NOTHING,
    ) -> None:
        self.kind, self.args, self.outputs, self.origin, self.epilogue = kind, args, outputs, origin, epilogue
        self.inputs: list[Value] = []  # the values among `args`, in lists and tuples too
        self.is_flat = True  # none is in a list or a tuple
        for arg in args:
            if type(arg) is Value:
                self.inputs.append(arg)
            elif type(arg) is not Window and isinstance(arg, BRANCHES) and (nested := leaves(Value, arg)):
                self.inputs += nested
                self.is_flat = False
        if epilogue is not NOTHING:
            self.inputs += leaves(Value, epilogue)


class Program(NamedTuple):
    ops: Sequence[Op]
    outputs: Sequence[Value]

    @property
    def inputs(self) -> list[Value]:
        """What it reads or gives, but does not compute."""
        made = {value for op in self.ops for value in op.outputs}
        used = [*(value for op in self.ops for value in op.inputs), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in made]

    def text(self, label: Callable[[Address], str] | None = None) -> str:
        """One op a line. `label` names the inputs."""
        names: dict[Value, str] = {}
        lines = []
        for value in self.inputs:
            names[value] = f"%{len(names)}"
            where = (label or _label)(value.address) if value.address else _origin(value)
            lines.append(f"{names[value]} = {where} : {_type_text(value)}")
        for op in self.ops:
            call = f"{op.kind}({', '.join(_arg_text(arg, names) for arg in _shown(op.args))})"
            call += "".join(f" | {step}" for step in _steps(op.epilogue, names))
            for value in op.outputs:
                names[value] = f"%{len(names)}"
            if op.outputs:
                results = ", ".join(names[value] for value in op.outputs)
                call = f"{results} = {call} : {', '.join(map(_type_text, op.outputs))}"
            lines.append(f"{call}  # {op.origin.name}{', backward' * op.origin.is_backward}")
        return "\n".join([*lines, f"return {', '.join(names[value] for value in self.outputs)}".rstrip()])

    def __str__(self) -> str:
        return self.text()


class Loop:
    """The body of a scan. Its `parameters` are the carry, an item of each sequence, and what it captured."""

    def __init__(self, body: Program, parameters: Sequence[Value]) -> None:
        self.body, self.parameters = body, parameters

    def __str__(self) -> str:
        return "{\n    " + str(self.body).replace("\n", "\n    ") + "\n}"


def _origin(value: Value) -> str:
    return "prepared from the weights" if value.params else "given"


def _label(address: Address) -> str:
    return f"{address.kind} {address.index}" + (f".{address.part}" if address.part else "")


def _dtype_text(dtype: np.dtype[Any]) -> str:
    return (
        "bool" if dtype.kind == "b" else "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"
    )


def _type_text(value: Value) -> str:
    return f"{_dtype_text(value.dtype)}[{','.join(map(str, value.shape))}]"


def _steps(epilogue: Epilogue, names: Mapping[Value, str]) -> Iterator[str]:
    words = "dequantize", "add", "dequantized", "rectify", "clip", "hard_swish", None, "quantize", "into"
    for word, setting in zip(words, epilogue, strict=True):
        if word and setting is not None:
            yield f"{word} {_arg_text(setting, names)}"


def _shown(args: Sequence[Any]) -> Iterator[Any]:
    """Without the unset options at the end."""
    count = len(args)
    while count and (args[count - 1] is None or args[count - 1] is False or _is_empty(args[count - 1])):
        count -= 1
    return iter(args[:count])


def _is_empty(arg: Any) -> bool:
    return isinstance(arg, tuple) and not arg


def _arg_text(arg: Any, names: Mapping[Value, str]) -> str:
    if isinstance(arg, Value):
        return names[arg]
    if isinstance(arg, Window):
        settings = zip(arg._fields, arg, (0, 1, 0, 1))
        parts = (f"{name} {'x'.join(map(str, n))}" for name, n, usual in settings if set(n) != {usual})
        return " ".join(parts)
    if isinstance(arg, list | tuple):
        return f"[{', '.join(_arg_text(item, names) for item in arg)}]"
    if isinstance(arg, np.ndarray):
        return f"{arg.flat[0]:g}" if arg.size and (arg == arg.flat[0]).all() else "constant"
    if isinstance(arg, range):
        return f"{arg.start}:{arg.stop}"
    if isinstance(arg, np.dtype):
        return _dtype_text(arg)
    if isinstance(arg, float):
        return f"{arg:g}"
    return getattr(arg, "__name__", None) or str(arg)
