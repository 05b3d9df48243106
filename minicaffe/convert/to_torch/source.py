"""The text of a PyTorch module, and its weights, gathered a layer at a time."""

from __future__ import annotations

import keyword
import re
from collections import Counter

import numpy as np

from minicaffe.convert.draft import Step, Value

# Names that the written file needs for itself.
_RESERVED = {*keyword.kwlist, "self", "torch", "nn", "np", "F", "float", "logits", "n"}
# The attributes of nn.Module that a layer might be called.
_MEMBERS = (
    "apply", "bfloat16", "buffers", "children", "compile", "cpu", "cuda", "double", "eval", "forward", "half",
    "ipu", "load_state_dict", "modules", "mtia", "parameters", "state_dict", "to", "train", "training",
    "type", "xpu", "zero_grad",
)  # fmt: skip


def identifier(name: str, taken: set[str]) -> str:
    """A Python name like `name` that is not yet `taken`, and from now on is."""
    result = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_") or "x"
    result = f"x{result}" if result[0].isdigit() else result
    while result in taken or result in _RESERVED:
        result += "_"
    taken.add(result)
    return result


def number(value: float) -> str:
    """The shortest text that gives the same float32."""
    return str(np.float32(value)).removesuffix(".0") if np.isfinite(value) else f'float("{value}")'


def sizes(values: object) -> str:
    """One number if all are the same, and else a tuple."""
    listed = np.ravel(values).tolist()  # type: ignore[call-overload]
    return str(listed[0] if len(set(listed)) == 1 else tuple(listed))


def call(function: str, *arguments: object, **options: tuple[object, object]) -> str:
    """Each option is its value, and the default at which it is left out."""
    given = [f"{name}={value}" for name, (value, default) in options.items() if str(value) != str(default)]
    return f"{function}({', '.join([*map(str, arguments), *given])})"


class Source:
    def __init__(self, readers: Counter[Value]) -> None:
        self.readers = readers
        self.setup: list[str] = []  # the lines of __init__
        self.body: list[str] = []  # and of forward
        self.weights: dict[str, np.ndarray] = {}
        self.variables: dict[Value, str] = {}
        self.norms: dict[Value, str] = {}  # the module that made each top of a BatchNorm
        self._attributes, self._locals = set(_MEMBERS), set[str]()
        self._holders: dict[str, Value] = {}  # the latest value of each blob
        self._shared: dict[str, str] = {}

    def variable(self, value: Value, step: Step | None = None) -> str:
        """For a new value. A layer that works in place assigns to its bottom's variable."""
        earlier = self._holders.get(value.name)
        overwrites = step and earlier in step.bottoms and earlier and self.readers[earlier] == 1
        name = self.variables[earlier] if overwrites and earlier else identifier(value.name, self._locals)
        self._holders[value.name], self.variables[value] = value, name
        return name

    def module(self, step: Step, constructor: str, **arrays: np.ndarray) -> str:
        """Add a submodule. `arrays` are its parameters, in the order of the layer's blobs."""
        name = identifier(step.spec.name, self._attributes)
        self.setup.append(f"self.{name} = {constructor}")
        for place, (part, array) in enumerate(arrays.items()):
            self.store(step, place, f"{name}.{part}", array)
        return f"self.{name}"

    def parameter(self, step: Step, place: int, array: np.ndarray, suffix: str = "") -> str:
        """Add a bare parameter."""
        name = identifier(step.spec.name + suffix, self._attributes)
        self.setup.append(f"self.{name} = nn.Parameter(torch.zeros({array.shape}))")
        self.store(step, place, name, array)
        return f"self.{name}"

    def store(self, step: Step, place: int, key: str, array: np.ndarray) -> None:
        """Keep blob `place` of a layer, frozen or shared as it is in the net."""
        self.weights[key] = array
        for param in step.spec.param[place : place + 1]:
            first = self._shared.setdefault(param.name, key) if param.name else key
            if first != key and self.weights[first].shape == array.shape:
                self.setup.append(f"self.{key} = self.{first}")
            elif not param.lr_mult:
                self.setup.append(f"self.{key}.requires_grad_(False)  # lr_mult: 0")
