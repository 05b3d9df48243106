"""ONNX models as Caffe nets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from minicaffe.backends.ops import Shape
from minicaffe.convert import comparing, runtime
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Converted
from minicaffe.convert.from_onnx import metadata, quantized
from minicaffe.convert.from_onnx.call import Tensor
from minicaffe.convert.from_onnx.walk import Walk
from minicaffe.convert.stock import to_stock
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats.paths import reporting
from minicaffe.net import Net


class Imported(NamedTuple):
    model: Converted
    shapes: dict[str, Shape]
    error: float | None  # relative, against ONNX Runtime
    any_batch: bool | None  # whether the net takes other batch sizes; None if that was not tried
    steps: Preprocessing | None  # as the model's metadata has them


def import_onnx(
    path: Path,
    name: str,
    shapes: Sequence[tuple[str, Shape]] = (),
    outputs: Sequence[str] = (),
    stock: bool = False,
    check: bool = True,
) -> Imported:
    """`shapes` pairs inputs' names with their shapes. Empty names stand for the other inputs, in order."""
    model = _read(path)
    is_edited = metadata.remove_built_in_preprocessing(model) or bool(outputs)
    sizes = _input_shapes(model, list(shapes))
    items = [shape[1:] for shape in sizes.values()]
    steps = metadata.preprocessing(model, items[0], with_classes=not outputs) if items else None
    if outputs:
        del model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))

    def convert(follow_batch: bool) -> tuple[Converted, dict[str, Tensor]]:
        walk = Walk(model, sizes, follow_batch)
        converted = walk.convert(name)
        return to_stock(converted, follow_batch) if stock else converted, walk.scope.roundings

    converted, roundings = convert(follow_batch=True)
    if not check:
        return Imported(converted, sizes, None, None, steps)
    net = quantized.without_roundings(converted).load()  # ties could pass for a mixing of the items
    inputs = comparing.sample(net.graph, sizes)
    types = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    inputs = {k: (x if types[k].kind == "f" else np.abs(x)).astype(types[k]) for k, x in inputs.items()}
    found = comparing.forward(net, inputs, converted.outputs)
    if not (any_batch := _takes_any_batch(net, inputs, found)):
        converted, roundings = convert(follow_batch=False)  # which refuses other batches
    if roundings:
        levels = quantized.runtime_levels(model, roundings, inputs)
        found = quantized.forward_with_ties(converted.load(), inputs, converted.outputs, levels)
    elif not any_batch:
        found = comparing.forward(converted.load(), inputs, converted.outputs)

    def source(given: Arrays) -> Arrays:
        results = next(runtime.run(model if is_edited else path, [given], optimize=not roundings))
        return {
            blob: results[x.name].astype(np.float32) for blob, x in zip(converted.outputs, model.graph.output)
        }

    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    error = comparing.compare(
        found, source, inputs, "ONNX Runtime's", 1e-2 if is_half else comparing.TOLERANCE
    )
    return Imported(converted, sizes, error, any_batch, steps)


def _read(path: Path) -> onnx.ModelProto:
    try:
        with reporting("read", path):
            model = onnx.load(path, format="protobuf")
    except DecodeError:
        model = onnx.ModelProto()
    except (onnx.checker.ValidationError, ValueError) as fault:
        cure = "keep the file that holds the weights beside the model"
        raise CaffeError(
            f"cannot read the weights of {quoted(path)}: {printable(str(fault))}", help=cure
        ) from None
    if not model.graph.output:
        raise CaffeError(f"{quoted(path)} is not an ONNX model, or is cut short")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _input_shapes(model: onnx.ModelProto, given: list[tuple[str, Shape]]) -> dict[str, Shape]:
    stored = {tensor.name for tensor in model.graph.initializer}
    noted = metadata.input_shapes(model)
    shapes = {}
    for entry in (entry for entry in model.graph.input if entry.name not in stored):
        dims = entry.type.tensor_type.shape.dim
        declared, names = [max(dim.dim_value, 0) for dim in dims], [name for name, _ in given]
        by = " x " if any(len(dim.dim_param) > 1 for dim in dims) else "x"
        text = by.join(str(size or dim.dim_param or "?") for size, dim in zip(declared, dims))
        if entry.name in names or "" in names:
            _, shape = given.pop(names.index(entry.name if entry.name in names else ""))
            if dims and (len(shape) != len(dims) or any(a not in (0, b) for a, b in zip(declared, shape))):
                message = f"the input {quoted(entry.name)} is {printable(text)}, not {shape_text(shape)}"
                raise CaffeError(message, help="export the model with that shape, or with dynamic axes")
        else:
            shape = tuple(noted.get(entry.name, declared))
            shape = (1, *shape[1:]) if declared[:1] == [0] else shape
        if 0 in shape or not entry.type.tensor_type.HasField("shape") and not shape:
            message = (
                f"the input {quoted(entry.name)} has no fixed shape: {printable(text or 'none is declared')}"
            )
            raise CaffeError(message, help=f"add --shape {printable(entry.name)}=N,C,H,W")
        shapes[entry.name] = shape
    if given:
        spare = quoted(given[0][0]) if given[0][0] else "one --shape too many"
        raise CaffeError(f"no input takes {spare}", help=f"the inputs are: {printable(', '.join(shapes))}")
    return shapes


def _takes_any_batch(net: Net, inputs: Arrays, outputs: Arrays) -> bool:
    """Whether the items give the same when others come before them."""
    if not all(x.ndim for x in (*inputs.values(), *outputs.values())):
        return False
    doubled = {name: np.concatenate([np.flip(x), x]) for name, x in inputs.items()}
    try:
        found = comparing.forward(net, doubled, outputs)
    except CaffeError:
        return False
    return all(comparing.difference(found[name][len(y) :], y) < 1e-2 for name, y in outputs.items())
