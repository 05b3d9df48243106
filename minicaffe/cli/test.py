"""Score trained weights on a net's test data.

example:
  minicaffe test runs/lenet
  minicaffe test runs/lenet --data more_photos/
  minicaffe test train_val.prototxt --weights net.caffemodel --iterations 100
"""

from __future__ import annotations

import argparse

from minicaffe.cli import _nets, _preprocessing
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError
from minicaffe.training.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FOLDER | NET --weights FILE) [options]"
    parser.add_argument("file", nargs="?", metavar="FOLDER | NET", help="a training run's folder, or a net")
    parser.add_argument("--model", help=argparse.SUPPRESS)
    add = parser.add_argument
    add("--weights", type=comma_list, default=[], metavar="FILE", help="(default: the run's newest)")
    add("--data", "--test-data", metavar="PATH", help="as for train, if the net has no data layer")
    add("--iterations", type=positive, metavar="N", help="batches (default: enough for all the data)")
    add("--batch-size", type=positive, metavar="N", help="items in each")
    _nets.add_net_flags(parser)
    _preprocessing.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.training import measuring, terminal

    file = _nets.one_file(args.file, args.model, "--model")
    if file is None:
        raise CaffeError("give a training run's folder, or a net and --weights")
    options = Options(
        data=args.data, batch_size=args.batch_size, weights=args.weights, **_preprocessing.given(args)
    )
    with terminal.headlines_only():
        _nets.hardware(args).select()
        net, batches = measuring.net_to_score(file, options, _nets.net_state(args, "TEST"))
        measuring.score(net, args.iterations or batches)
