"""Convert an MXNet model to a prototxt and a caffemodel. MXNet itself is not needed.

example:
  minicaffe import-mxnet resnet-symbol.json resnet-0000.params --shape 1,3,224,224 -o resnet
"""

from __future__ import annotations

import argparse
import os

from minicaffe.cli import _converting
from minicaffe.convert.mxnet import import_mxnet
from minicaffe.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("symbol", metavar="SYMBOL.json", help="the graph")
    what = "the trained arrays; without them only the prototxt is written"
    parser.add_argument("params", nargs="?", metavar="FILE.params", help=what)
    what = (
        "the input's shape, which MXNet's files lack; repeat it for several inputs, in order or as INPUT=N,C"
    )
    parser.add_argument(
        "--shape", type=_converting.shape, action="append", required=True, metavar="N,C,H,W", help=what
    )
    _converting.add_output_flag(parser)


def run(args: argparse.Namespace) -> None:
    stem = _converting.stem(
        args.output, os.path.basename(args.symbol).removesuffix(".json").removesuffix("-symbol")
    )
    model = import_mxnet(args.symbol, args.params, args.shape, os.path.basename(stem))
    print(f"Wrote {printable(' and '.join(model.save(stem)))}")
    print(f"Outputs: {printable(', '.join(model.outputs))}")
    if args.params:
        print("The net takes its input as it did in MXNet: for images, that is usually RGB, not Caffe's BGR.")
    else:
        print("No .params file was given, so there are no weights: the net is ready to be trained.")
