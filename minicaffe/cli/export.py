"""Convert a trained net to ONNX, and check the result in ONNX Runtime.

example:
  minicaffe export deploy.prototxt net.caffemodel -o model.onnx
  minicaffe export runs/lenet -o lenet.onnx
"""

from __future__ import annotations

import argparse
import importlib.util
import logging
from pathlib import Path

from minicaffe import log
from minicaffe.errors import CaffeError, printable, quoted, shape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FOLDER | NET", type=Path, help="a training run's folder, or a net")
    parser.add_argument("weights", metavar="WEIGHTS", type=Path, nargs="?", help="a run's newest by default")
    parser.add_argument("-o", "--out", "--output", type=Path, metavar="FILE", help="default: NAME.onnx")
    parser.add_argument("--no-check", action="store_true", help="do not compare the model with the net")


def run(args: argparse.Namespace) -> None:
    for module in ["onnx"] if args.no_check else ["onnx", "onnxruntime"]:
        if not importlib.util.find_spec(module):
            raise CaffeError(f"export needs the package {module}", help='pip install "minicaffe[onnx]"')
    from minicaffe.convert import to_onnx
    from minicaffe.net import Net
    from minicaffe.prediction.model import find
    from minicaffe.proto.caffe_pb2 import TEST

    if args.out and args.out.suffix.lower() not in (".onnx", ""):
        message = f"export writes ONNX, but the name {quoted(args.out)} stands for another format"
        raise CaffeError(message, help=f"use -o {printable(str(args.out.with_suffix('.onnx')))}")
    document, weights, preprocessing = find(args.model, args.weights, read=to_onnx.read_without_python)
    args.out = args.out or Path(f"{args.model.resolve().stem}.onnx")
    if args.out.exists() and any(args.out.samefile(source) for source in (args.model, weights)):
        raise CaffeError("the model would overwrite a file that it is made from", help="choose another -o")
    with log.only(logging.WARNING):
        exported, agreements = to_onnx.export(
            Net(document, TEST, weights=weights), args.out, not args.no_check
        )

    lines = [f"Wrote {args.out}"]
    for side, ends in ("input", exported.model.graph.input), ("output", exported.model.graph.output):
        for end in ends:
            dims = (dim.dim_param or dim.dim_value or "?" for dim in end.type.tensor_type.shape.dim)
            lines.append(f"  {side} {end.name}: {' x '.join(map(str, dims)) or 'a scalar'}")
    if preprocessing and preprocessing.trained_on != "numbers":
        lines.append(f"  The model does not prepare images. They should be: {preprocessing}.")
    for shapes, outputs, layers in agreements:
        errors = f"relative error {outputs:.1e} in the outputs, at most {layers:.1e} in any layer"
        lines.append(f"ONNX Runtime on {', '.join(map(shape_text, shapes.values()))}: {errors}")
        if not outputs < to_onnx.TOLERANCE:
            lines.append("  Every layer agrees. The outputs differ by random masks, or by ties in rounding.")
    print("\n".join(map(printable, lines)))
