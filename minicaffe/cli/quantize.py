"""Make a trained net compute in int8: faster, and a quarter of the size.

It finds each blob's range on samples, keeps the layers that suffer most in float32, and reports how the
outputs and the accuracy moved. The folder of a training run knows its data and preprocessing.

example:
  minicaffe quantize runs/resnet18 -o resnet18_int8
  minicaffe quantize deploy.prototxt net.caffemodel --data photos/ --mean 104,117,123 -o int8
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from pathlib import Path

from minicaffe.cli import _converting, _preprocessing
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError, printable, quoted

_OPTIONS = ("samples", "test_samples", "tolerance", "keep", "pretrained")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FOLDER | NET WEIGHTS --data SAMPLES) -o NAME [options]"
    add = parser.add_argument
    add("model", metavar="FOLDER | NET", type=Path, help="a training run's folder, or a net")
    add("weights", metavar="WEIGHTS", type=Path, nargs="?", help="a run's own by default")
    _preprocessing.add_pretrained_flag(parser)
    _converting.add_output_flag(parser)
    what = "images, a folder of them, .npy files, or whatever train takes"
    add("--data", nargs="+", metavar="SAMPLES", help=what)
    add("--samples", type=positive, metavar="N", help="items to calibrate on (default: 256)")
    add("--test-samples", type=positive, metavar="N", help="other items to compare on (default: 2000)")
    what = "of the outputs' relative error; with inf, every layer is in int8 (default: 0.05)"
    add("--tolerance", type=float, metavar="E", help=what)
    add("--keep", type=comma_list, metavar="A,B", help="leave these layers in float32")
    add("--json", action="store_true", help="print the report as JSON")
    _preprocessing.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.prediction.model import find
    from minicaffe.quantization import quantize
    from minicaffe.training import terminal

    flags = {name: value for name, value in _preprocessing.given(args).items() if value is not None}
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    with terminal.headlines_only():
        document, weights, _ = find(args.model, args.weights, flags=flags, pretrained=bool(args.pretrained))
        sources = [
            document.path or args.model,
            weights,
            *(args.model.glob("*") if args.model.is_dir() else ()),
        ]
        stem = _converting.stem(args.output, f"{args.model.resolve().stem}_int8", sources)
        if not (folder := Path(stem).parent).is_dir():  # said now, since the work may take minutes
            raise CaffeError(
                f"there is no folder {quoted(folder)} to write in", help="make it, or choose another -o"
            )
        model, report = quantize(args.model, weights, args.data, **options, **flags)
    paths = model.save(stem)
    if args.json:
        print(json.dumps({"files": paths} | dataclasses.asdict(report), indent=2))
        return
    sizes = " from ".join(f"{os.path.getsize(path) / 1e6:.2f} MB" for path in (paths[1], weights))
    print(printable(f"Wrote {' and '.join(paths)} ({sizes})."), *report.lines(), sep="\n")
