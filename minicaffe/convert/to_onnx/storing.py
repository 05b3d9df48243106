"""Where a model's constants go: into it, or if that would break protobuf's limit, into a file beside it."""

from __future__ import annotations

import copy
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from minicaffe.convert.comparing import Arrays
from minicaffe.formats.paths import atomic_write

LIMIT = (1 << 31) - (1 << 26)  # bytes of constants in one file, which leaves room for the rest
_SMALL = 1024  # values; shape inference reads such constants
_PAGE = 1 << 16  # so that a runtime can map the file, on any system


def attach(model: onnx.ModelProto, constants: Arrays) -> Arrays:
    """Add `constants` to the model. Gives those that it only refers to."""
    is_large = sum(array.nbytes for array in constants.values()) > LIMIT
    external = {name: x for name, x in constants.items() if is_large and x.size > _SMALL}
    for name, array in constants.items():
        if name in external:
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_location=TensorProto.EXTERNAL
            )
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor.external_data.add(key="location", value="unsaved")
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return external


def halved(bare: onnx.ModelProto, constants: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """A model without constants, in float16 but for its inputs and outputs; and what `attach` gives."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, ends = copy.deepcopy(bare), [end.name for end in (*bare.graph.input, *bare.graph.output)]
    # The weights pass as inputs, since the converter cannot take a model over the limit.
    weights = {name: x for name, x in constants.items() if x.dtype == np.float32 and x.size > _SMALL}
    attach(model, {name: x for name, x in constants.items() if name not in weights})
    model.graph.input.extend(
        helper.make_tensor_value_info(k, TensorProto.FLOAT, x.shape) for k, x in weights.items()
    )
    model = convert_float_to_float16(model, keep_io_types=ends)
    del model.graph.input[len(bare.graph.input) :]
    _sort(model.graph, set(weights))
    largest = np.finfo(np.float16).max
    return model, attach(model, {k: x.clip(-largest, largest).astype(np.float16) for k, x in weights.items()})


def _sort(graph: onnx.GraphProto, known: set[str]) -> None:
    """The converter puts its casts last, and ONNX wants each node after those that it reads."""
    makers = {
        name: place for place, node in enumerate(graph.node) for name in node.output if name not in known
    }
    order: dict[int, None] = {}

    def visit(place: int) -> None:
        if place not in order:
            for name in graph.node[place].input:
                if name in makers:
                    visit(makers[name])
            order[place] = None

    for place in range(len(graph.node)):
        visit(place)
    nodes = [copy.deepcopy(graph.node[place]) for place in order]
    del graph.node[:]
    graph.node.extend(nodes)


def data_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_external(model: onnx.ModelProto, external: Arrays, path: Path) -> None:
    """Write the constants that the model at `path` refers to, and tell it where they are."""
    with atomic_write(data_beside(path)) as file:
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in external):
            file.write(bytes(-file.tell() % _PAGE))
            array = np.ascontiguousarray(external[tensor.name])
            del tensor.external_data[:]
            for key, value in (
                ("location", data_beside(path).name),
                ("offset", file.tell()),
                ("length", array.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(value))
            file.write(array.data)
