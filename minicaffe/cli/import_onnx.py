"""Convert an ONNX model to a prototxt and a caffemodel, and check them against ONNX Runtime.

example:
  minicaffe import-onnx model.onnx -o model
  minicaffe import-onnx yolo.onnx --shape 1,3,320,320 --stock -o yolo
"""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

from minicaffe import log
from minicaffe.cli import _converting
from minicaffe.cli._flags import comma_list
from minicaffe.errors import printable, shape_text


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

    stem = _converting.stem(args.output, args.model.stem)
    with log.only(logging.ERROR):
        model, shapes, error, any_batch = import_onnx(
            args.model, os.path.basename(stem), args.shape, args.outputs, args.stock, not args.no_check
        )
    lines = [f"Wrote {' and '.join(model.save(stem))}, with {len(model.net.layer)} layers"]
    lines += [f"Inputs: {', '.join(f'{name} ({shape_text(shape)})' for name, shape in shapes.items())}"]
    lines += [f"Outputs: {', '.join(model.outputs)}"]
    if error is not None:
        lines.append(f"ONNX Runtime agrees: relative error {error:.1e}")
    if any_batch is False:
        lines.append("The model does not keep its items apart on axis 0, so the net's batch size is fixed.")
    lines.append(
        "The net takes its input as the model did: for images, that is usually RGB, not Caffe's BGR."
    )
    print("\n".join(map(printable, lines)))
