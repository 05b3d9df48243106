"""Prepare a trained net for deployment: fold BatchNorm and Scale, and drop Dropout and dead layers.

example:
  minicaffe optimize deploy.prototxt net.caffemodel -o folded
  minicaffe optimize runs/resnet18 --stock -o resnet18_stock
"""

from __future__ import annotations

import argparse
import logging
from collections import Counter
from pathlib import Path

from minicaffe import log
from minicaffe.cli import _converting, _preprocessing
from minicaffe.cli._flags import comma_list
from minicaffe.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="FOLDER | NET", type=Path, help="a training run's folder, or a net")
    add("weights", metavar="WEIGHTS", type=Path, nargs="?", help="a run's own by default")
    _preprocessing.add_pretrained_flag(parser)
    _converting.add_output_flag(parser)
    _converting.add_stock_flag(parser)
    add("--outputs", type=comma_list, default=[], metavar="A,B", help="end the net at these blobs")
    add("--no-check", action="store_true", help="do not compare the result with the net")


def run(args: argparse.Namespace) -> None:
    from minicaffe.convert.optimize import optimize
    from minicaffe.formats.weights import SavedLayer
    from minicaffe.net import Net
    from minicaffe.prediction.model import find
    from minicaffe.proto.caffe_pb2 import TEST
    from minicaffe.training.preparation import as_records

    document, weights, steps = find(args.model, args.weights, pretrained=args.pretrained)
    sources = [document.path or args.model, weights]
    stem = _converting.stem(args.output, f"{args.model.resolve().stem}_optimized", sources)
    with log.only(logging.ERROR):
        net = Net(document, TEST, weights=weights)
        model, before, error = optimize(net, args.outputs, args.stock, not args.no_check)
    if model.weights is not None:
        records = as_records(steps, tuple(net.blobs[net.inputs[0]].shape)[1:])
        model.weights[:0] = [SavedLayer(record, []) for record in records]
    after = Counter(layer.type for layer in model.net.layer)
    lines = [f"Wrote {' and '.join(model.save(stem))}: {before.total()} layers became {after.total()}"]
    for word, change in ("removed", before - after), ("added", after - before):
        if change:
            lines.append(f"  {word}: {', '.join(f'{count} {kind}' for kind, count in change.most_common())}")
    if error is not None:
        lines.append(f"The original agrees: relative error {error:.1e}")
    if steps and steps.trained_on != "numbers":
        lines.append(f"Images should be: {steps}.")
    print("\n".join(map(printable, lines)))
