"""MXNet models as Caffe nets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.convert.draft import Converted, Draft, Value
from minicaffe.convert.mxnet import layers, tensors  # noqa: F401 (they register the operators)
from minicaffe.convert.mxnet.call import LABEL_READERS, OPERATORS, Call, canonical, variable_shape
from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats import prototxt
from minicaffe.formats.mxnet import Output, Symbol, read_params, read_symbol
from minicaffe.formats.paths import PathLike
from minicaffe.formats.weights import SavedLayer, write_weights
from minicaffe.proto.caffe_pb2 import NetParameter


def import_mxnet(
    symbol_path: PathLike, params_path: PathLike | None, shapes: Sequence[tuple[str, Shape]], name: str
) -> Converted:
    """`shapes` pairs each input's name with its shape. Empty names stand for the other inputs, in order."""
    symbol = read_symbol(symbol_path)
    arrays = None if params_path is None else read_params(params_path)
    needed = _needed(symbol)
    nodes = [symbol.nodes[index] for index in needed]
    if unknown := sorted({node.op for node in nodes if canonical(node.op) not in (*OPERATORS, "null")}):
        raise CaffeError(
            f"{quoted(symbol_path)} uses operators with no Caffe form: {printable(', '.join(unknown))}"
        )
    variables = [node.name for node in nodes if node.op == "null"]
    if arrays and not any(variable in arrays for variable in variables):
        cure = (
            "use the pair that one checkpoint or one Gluon export() wrote; save_parameters() uses other names"
        )
        raise CaffeError(f"no array in {quoted(params_path)} belongs to {quoted(symbol_path)}", help=cure)

    model = _Model(symbol, needed, arrays, list(shapes))
    heads = [model.value(head) for head in model.convert()]
    if model.shapes:
        spare = quoted(model.shapes[0][0]) if model.shapes[0][0] else "one --shape too many"
        raise CaffeError(
            f"no input takes {spare}", help=f"the inputs are: {printable(', '.join(model.inputs))}"
        )
    steps, outputs = model.draft.finish(heads)
    return Converted.of(printable(name), steps, outputs, has_weights=arrays is not None)


def _needed(symbol: Symbol) -> list[int]:
    """The nodes that the outputs depend on, in order. Inference needs no labels."""
    needed = {index for index, _ in symbol.heads}
    for index, node in reversed(list(enumerate(symbol.nodes))):
        if index in needed:
            needed.update(source for source, _ in node.inputs[: 1 if node.op in LABEL_READERS else None])
    return sorted(needed)


class _Model:
    """The walk over a symbol. A variable's role is settled by the operator that first reads it."""

    def __init__(
        self,
        symbol: Symbol,
        needed: list[int],
        arrays: dict[str, np.ndarray] | None,
        shapes: list[tuple[str, Shape]],
    ) -> None:
        self.symbol, self.needed, self.arrays, self.shapes = symbol, needed, arrays, shapes
        self.draft = Draft({node.name for node in symbol.nodes})
        self.values: dict[int, list[Value]] = {}
        self.inputs: list[str] = []
        self.readers = Counter(symbol.nodes[i].name for at in needed for i, _ in symbol.nodes[at].inputs)

    def convert(self) -> list[Output]:
        for index in self.needed:
            if self.symbol.nodes[index].op != "null":
                self.values[index] = self._call(index).run()
        return self.symbol.heads

    def value(self, output: Output) -> Value:
        index, which = output
        if index not in self.values:
            self.values[index] = [self._variable(index)]
        if which >= len(self.values[index]):
            node = self.symbol.nodes[index]
            raise CaffeError(f"output {which} of {printable(node.op)} {quoted(node.name)} has no Caffe form")
        return self.values[index][which]

    def _call(self, index: int) -> Call:
        node = self.symbol.nodes[index]
        sources = [self.symbol.nodes[source] for source, _ in node.inputs]
        return Call(
            self.draft, node, sources, self.arrays, self.readers, lambda i: self.value(node.inputs[i])
        )

    def _variable(self, index: int) -> Value:
        """A variable that is read as data: a stored array, or else one of the net's inputs."""
        node, call = self.symbol.nodes[index], self._call(index)
        names = [name for name, _ in self.shapes]
        if self.arrays is not None:
            stored = self.arrays[node.name].shape if node.name in self.arrays else None
        else:
            stored = None if node.name in names or node.name.startswith("data") else variable_shape(node)
        if stored is not None:
            return call.run(lambda call: call.variable(stored))[0]
        if node.name not in names and "" not in names:
            cure = f"if it is an input, add --shape {printable(node.name)}=N,C,H,W"
            raise CaffeError(
                f"the variable {quoted(node.name)} has neither a stored array nor a shape", help=cure
            )
        _, shape = self.shapes.pop(names.index(node.name if node.name in names else ""))
        self.inputs.append(node.name)
        return call.run(lambda call: call.layer("Input", input_param={"shape": [{"dim": shape}]}))[0]
