"""What `export` notes in a model: its inputs' shapes, its class names and its preprocessing."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from minicaffe.backends.ops import Shape
from minicaffe.data.preprocessing import Preprocessing


def _noted(model: onnx.ModelProto, key: str) -> Any:
    """None if there is no such JSON. Other programs may use the same keys in their own ways."""
    try:
        return json.loads(next((entry.value for entry in model.metadata_props if entry.key == key), "null"))
    except ValueError:
        return None


def _are_sizes(sizes: Any) -> bool:
    return isinstance(sizes, list) and all(isinstance(size, int) and 0 <= size < 1 << 31 for size in sizes)


def input_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    noted = _noted(model, "input_shapes")
    pairs = noted.items() if isinstance(noted, dict) else ()
    return {name: tuple(shape) for name, shape in pairs if _are_sizes(shape)}


def remove_built_in_preprocessing(model: onnx.ModelProto) -> bool:
    """Make the model start where its net did, since `predict` does those steps. Gives whether it changed."""
    fields, shapes, graph = _noted(model, "preprocessing"), input_shapes(model), model.graph
    if not (isinstance(fields, dict) and fields.get("built_in") and len(shapes) == len(graph.input) == 1):
        return False
    ((name, shape),) = shapes.items()
    for count, node in enumerate(graph.node, 1):
        if name in node.output:
            del graph.node[:count]
            batch = graph.input[0].type.tensor_type.shape.dim[0]
            dims = [batch.dim_value or None, *shape[1:]]
            graph.input[0].CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
            return True
    return False


def preprocessing(model: onnx.ModelProto, item: Shape, with_classes: bool) -> Preprocessing | None:
    """For a net whose input takes items of that shape. None if the model does not say."""
    names, fields = _noted(model, "classes"), _noted(model, "preprocessing")
    is_named = with_classes and isinstance(names, list) and all(isinstance(name, str) for name in names)
    classes = tuple(names) if is_named else ()
    if fields is None:
        return Preprocessing(trained_on="numbers", shape=item, classes=classes) if classes else None
    try:
        return _steps(fields, item, classes)
    except (ValueError, TypeError, KeyError):
        return None


def _steps(fields: dict[str, Any], item: Shape, classes: tuple[str, ...]) -> Preprocessing:
    size, crop, order = fields["size"], fields["crop"], fields["order"]
    height, width = crop if isinstance(crop, list) else (crop, crop)
    if not _are_sizes([*(size or ()), height, width]) or order not in ("RGB", "BGR", None):
        raise ValueError("these are not our fields")
    mean, std = (
        None if fields[key] is None else np.array(fields[key], np.float32) for key in ("mean", "std")
    )
    shape = None if size is None else (item[0], *size) if len(item) == 3 and len(size) == 2 else item
    return Preprocessing(
        channels=1 if len(item) == 3 and item[0] == 1 else 3,
        order=order,
        shape=shape,
        crop=tuple(crop) if isinstance(crop, list) else crop,
        mean=mean,
        scale=float(fields["scale"]),
        trained_on="pixels" if fields.get("images", True) else "numbers",
        classes=classes,
        crop_fraction=float(fields["crop_fraction"]),
        std=std,
    )
