"""Convert a trained net to ONNX or to a PyTorch module, and check the result.

example:
  minicaffe export deploy.prototxt net.caffemodel -o model.onnx
  minicaffe export runs/resnet18 --preprocess --half -o resnet18.onnx
  minicaffe export runs/lenet -o lenet.py
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from minicaffe import log
from minicaffe.cli import _converting, _preprocessing
from minicaffe.errors import CaffeError, printable, quoted, shape_text

if TYPE_CHECKING:
    from minicaffe.data.preprocessing import Preprocessing
    from minicaffe.net import Net


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="FOLDER | NET", type=Path, help="a training run's folder, or a net")
    add("weights", metavar="WEIGHTS", type=Path, nargs="?", help="a run's own by default")
    add("-o", "--out", "--output", type=Path, metavar="FILE", help="NAME.onnx (the default), or NAME.py")
    _preprocessing.add_pretrained_flag(parser)
    add("--preprocess", action="store_true", help="ONNX: take RGB images of bytes, of any size")
    add("--half", "--float16", "--fp16", action="store_true", help="ONNX: store and compute in float16")
    add("--no-check", action="store_true", help="do not compare the model with the net")
    _preprocessing.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.convert import runtime
    from minicaffe.convert.rewriting import read_without_python
    from minicaffe.net import Net
    from minicaffe.prediction.model import find
    from minicaffe.proto.caffe_pb2 import TEST
    from minicaffe.training import preparation

    args.out = args.out or Path(f"{args.model.resolve().stem}.onnx")
    is_module = args.out.suffix.lower() == ".py"
    if not is_module and args.out.suffix.lower() not in (".onnx", ""):
        message = f"export writes ONNX or Python, but the name {quoted(args.out)} stands for another format"
        raise CaffeError(
            message, help=f"use -o {printable(str(args.out.with_suffix('.onnx')))}, or a .py file"
        )
    if is_module and (args.preprocess or args.half):
        raise CaffeError("--preprocess and --half are for ONNX models")
    if not is_module:
        runtime.require("export", "onnx", *["onnxruntime"] * (args.half or not args.no_check))
    flags = {name: value for name, value in _preprocessing.given(args).items() if value is not None}
    document, weights, steps = find(args.model, args.weights, read_without_python, flags, args.pretrained)
    _converting.refuse_overwriting([args.out], [args.model, weights])
    with log.only(logging.WARNING):
        net = Net(document, TEST, weights=weights)
        is_assumed = args.preprocess and not (steps or flags)
        if net.inputs and (flags or args.preprocess):
            declared = tuple(net.blobs[net.inputs[0]].shape)[1:]
            steps = preparation.with_flags(steps or preparation.CAFFE, declared, **flags)
        lines = (_to_torch if is_module else _to_onnx)(net, steps, args)
    print("\n".join(map(printable, lines + [preparation.ASSUMED] * is_assumed)))


def _to_torch(net: Net, steps: Preprocessing | None, args: argparse.Namespace) -> list[str]:
    from minicaffe.convert import to_torch

    error = to_torch.export(net, args.out, not args.no_check, steps)
    lines = [f"Wrote {args.out} and {to_torch.weights_beside(args.out)}; its load() gives the module."]
    if steps and steps.trained_on != "numbers":
        lines.append(f"  The module does not prepare images. They should be: {steps}.")
    if error is not None:
        lines.append(f"PyTorch agrees: relative error {error:.1e}")
    elif not args.no_check:
        lines.append("It was not checked, which needs PyTorch and a net that draws no random numbers.")
    return lines


def _to_onnx(net: Net, steps: Preprocessing | None, args: argparse.Namespace) -> list[str]:
    from minicaffe.convert import to_onnx

    exported, agreements = to_onnx.export(net, args.out, not args.no_check, steps, args.preprocess, args.half)
    lines = [f"Wrote {args.out}" + f" and {to_onnx.storing.data_beside(args.out)}" * bool(exported.external)]
    for side, ends in ("input", exported.model.graph.input), ("output", exported.model.graph.output):
        for end in ends:
            dims = (dim.dim_param or dim.dim_value or "?" for dim in end.type.tensor_type.shape.dim)
            lines.append(f"  {side} {end.name}: {' x '.join(map(str, dims)) or 'a scalar'}")
    if args.preprocess:
        lines.append(f"  The model takes RGB images of bytes, and makes them: {steps}.")
    elif steps and steps.trained_on != "numbers":
        lines.append(f"  The model does not prepare images. They should be: {steps}.")
    is_int8 = any(node.type == "Quantize" for node in net.graph.nodes)
    for shapes, outputs, layers in agreements:
        errors = f"relative error {outputs:.1e} in the outputs, at most {layers:.1e} in any layer"
        sizes = ", ".join(map(shape_text, shapes.values()))
        if is_int8:  # noise overruns ranges that were found on real inputs, so the outputs tell nothing
            lines.append(f"ONNX Runtime on {sizes}: relative error at most {layers:.1e} in any layer")
            continue
        lines.append(f"ONNX Runtime on {sizes}: {errors}{' in float32' * args.half}")
        if not (args.half or outputs < to_onnx.TOLERANCE):
            lines.append("  Every layer agrees. The outputs differ by random masks, or by ties in rounding.")
    if any(node.spec.HasField("onnx_rounding") for node in net.graph.nodes):
        lines.append(
            "  To run in integers it rounds more blobs than the net, so its outputs differ a little."
        )
    return lines
