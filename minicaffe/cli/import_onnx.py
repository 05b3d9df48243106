"""Convert an ONNX model to a prototxt and a caffemodel, and check them against ONNX Runtime.

example:
  minicaffe import-onnx model.onnx -o model
  minicaffe import-onnx yolo.onnx --shape 1,3,320,320 --stock -o yolo
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from minicaffe import log
from minicaffe.cli import _converting
from minicaffe.cli._flags import comma_list
from minicaffe.errors import printable, shape_text

if TYPE_CHECKING:
    from minicaffe.backends.ops import Shape
    from minicaffe.convert.draft import Converted
    from minicaffe.data.preprocessing import Preprocessing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx", type=Path, help="the model")
    _converting.add_output_flag(parser)
    _converting.add_stock_flag(parser)
    what = "the shape of an input that has none fixed; repeat it for several, in order or as INPUT=N,C"
    add("--shape", type=_converting.shape, action="append", default=[], metavar="N,C,H,W", help=what)
    add("--outputs", type=comma_list, default=[], metavar="A,B", help="end the net at these tensors")
    add("--no-check", action="store_true", help="do not compare the net with the model")


def run(args: argparse.Namespace) -> None:
    from minicaffe.convert import runtime

    runtime.require("import-onnx", "onnx", "onnxruntime")
    from minicaffe.convert.from_onnx import import_onnx
    from minicaffe.formats.weights import int8_axis

    stem = _converting.stem(args.output, args.model.stem)
    with log.only(logging.ERROR):
        model, shapes, error, any_batch, steps = import_onnx(
            args.model, os.path.basename(stem), args.shape, args.outputs, args.stock, not args.no_check
        )
    mean_files = _record(model, steps, next(iter(shapes.values()))[1:], stem) if steps else []
    lines = [f"Wrote {' and '.join(model.save(stem) + mean_files)}, with {len(model.net.layer)} layers"]
    lines += [f"Inputs: {', '.join(f'{name} ({shape_text(shape)})' for name, shape in shapes.items())}"]
    lines += [f"Outputs: {', '.join(model.outputs)}"]
    if any(layer.type == "Quantize" for layer in model.net.layer):
        products = [x for x in model.net.layer if x.type in ("Convolution", "InnerProduct")]
        count = sum(int8_axis(layer) is not None for layer in products)
        lines.append(f"In int8: {count} of {len(products)} convolutions and inner products")
        if count < len(products):
            lines.append(
                "  That takes a quantized input, and symmetric 8-bit weights with a scale for each channel."
            )
    if error is not None:
        lines.append(f"ONNX Runtime agrees: relative error {error:.1e}")
    if any_batch is False:
        lines.append("The model does not keep its items apart on axis 0, so the net's batch size is fixed.")
    if not steps:
        lines.append(
            "The net takes its input as the model did: for images, that is usually RGB, not Caffe's BGR."
        )
    elif steps.trained_on == "pixels":
        lines.append(f"Images should be: {steps}. The weights file records that.")
    print("\n".join(map(printable, lines)))


def _record(model: Converted, steps: Preprocessing, item: Shape, stem: str) -> list[str]:
    """Put the steps among the weights. A mean image needs a file of its own, whose path is given back."""
    from minicaffe.formats.blobs import write_blob
    from minicaffe.formats.weights import SavedLayer
    from minicaffe.training.preparation import as_records

    paths = []
    if steps.mean is not None and steps.mean.ndim > 1:
        paths.append(f"{stem}.binaryproto")
        write_blob(paths[0], steps.mean)
        steps = dataclasses.replace(steps, mean_file=Path(paths[0]).absolute())
    (record,) = as_records(steps, item)
    if not steps.shape:  # each image keeps its own size
        record.feed_param.ClearField("shape")
    assert model.weights is not None
    model.weights.insert(0, SavedLayer(record, []))
    return paths
