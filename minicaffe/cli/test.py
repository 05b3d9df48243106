"""Score trained weights on a net's test data.

example:
  minicaffe test runs/lenet
  minicaffe test runs/lenet --data more_photos/ --confusion confusion.png --mistakes mistakes.png
  minicaffe test train_val.prototxt net.caffemodel --iterations 100
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from minicaffe.cli import _nets, _preprocessing
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError, printable
from minicaffe.training.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FOLDER | NET WEIGHTS) [options]"
    parser.add_argument("file", nargs="?", metavar="FOLDER | NET", help="a training run's folder, or a net")
    parser.add_argument("weights_file", nargs="?", metavar="WEIGHTS", help="the same as --weights")
    parser.add_argument("--model", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--weights", type=comma_list, default=[], metavar="FILE", help="(default: the run's best or newest)")
    add("--data", "--test-data", metavar="PATH", help="as for train, if the net has no data layer")
    add("--iterations", type=positive, metavar="N", help="batches (default: enough for all the data)")
    add("--batch-size", type=positive, metavar="N", help="items in each")
    _preprocessing.add_pretrained_flag(parser)
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--confusion", type=Path, metavar="FILE.png", help="draw the confusion matrix")
    add("--mistakes", type=Path, metavar="FILE.png", help="draw the worst mistakes")
    _nets.add_net_flags(parser)
    _preprocessing.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.training import evaluation, measuring, nets, sheets, terminal

    file = _nets.one_file(args.file, args.model, "--model")
    if file is None:
        raise CaffeError("give a training run's folder, or a net and --weights")
    if args.weights_file and args.weights:
        raise CaffeError("give the weights after the net or with --weights, not both")
    options = Options(
        data=args.data,
        batch_size=args.batch_size,
        weights=[args.weights_file] if args.weights_file else args.weights,
        pretrained=args.pretrained,
        **_preprocessing.given(args),
    )
    with terminal.headlines_only():
        _nets.hardware(args).select()
        net, batches = measuring.net_to_score(file, options, _nets.net_state(args, "TEST"))
        version = measuring.ap_version_of(file)
        result = evaluation.evaluator(net, None if args.iterations else nets.intake(net.graph)[1], version)
        sheets.check(result, args.confusion, args.mistakes)
        means = measuring.score(
            net, args.iterations or batches, result.add if result else lambda: None, version
        )
    if args.json:
        outputs = {
            name: [x if math.isfinite(x) else None for x in mean.tolist()] for name, mean in means.items()
        }
        single = {name: values[0] for name, values in outputs.items() if len(values) == 1}
        record = (
            result.record()
            if result
            else {"accuracy": single.get(terminal.accuracy_among(dict.fromkeys(single, 0.0)) or "")}
        )
        print(json.dumps(record | {"outputs": outputs | single}, indent=2))
    else:
        lines = [f"{printable(name)} = {' '.join(f'{x:g}' for x in mean)}" for name, mean in means.items()]
        print("\n".join(result.table() if result else lines))
    sheets.draw(result, args.confusion, args.mistakes)
