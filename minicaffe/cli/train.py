"""Train a net, from a net file or a solver file.

A net with no data layer trains on --data, or else on a bundled sample. One with no loss is
completed, and one with no solver gets defaults. Ctrl-C saves the run, and --resume goes on with it.

example:
  minicaffe train lenet
  minicaffe train net.prototxt --data photos/ --iterations 2000 --set 'type: "Adam"'
  minicaffe train solver.prototxt --weights pretrained.caffemodel
  minicaffe train --resume runs/lenet
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from minicaffe.cli import _nets, _preprocessing
from minicaffe.cli._flags import positive
from minicaffe.errors import CaffeError, quoted
from minicaffe.training.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    what = "a net, a solver, a folder that holds one, or a bundled model such as lenet"
    parser.add_argument("file", nargs="?", metavar="FILE", help=what)
    parser.add_argument("stray", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--solver", "--model", help=argparse.SUPPRESS)

    add = parser.add_argument_group("data, for a net that has no data layer").add_argument
    kinds = "a folder of classes, an image list, an LMDB, IDX files, or an npz or HDF5 file"
    add("--data", type=_nets.absolute, metavar="PATH", help=kinds)
    add("--test-data", type=_nets.absolute, metavar="PATH", help="the same, to test on")
    add("--holdout", type=share, metavar="SHARE", help="else test on this share of --data (default: 0.1)")
    _preprocessing.add_flags(parser)

    add = parser.add_argument_group("solver").add_argument
    add("--iterations", type=positive, metavar="N", help="train until this iteration")
    add("--lr", type=rate, metavar="RATE", help="the base learning rate")
    add("--batch-size", type=positive, metavar="N", help="items in each training batch")
    add("--seed", type=seed, metavar="N", help="of the fillers, the dropout masks and the data's order")
    add("--set", action="append", default=[], metavar="'F: V'", help="any solver field; may be repeated")
    add("--weights", type=_nets.absolute_list, default=[], metavar="A,B", help="fine-tune from these files")

    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, metavar="DIR", help="its folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on from its newest snapshot, with its options")
    add("--snapshot", metavar="STATE", help="go on from this .solverstate file")
    add("--tensorboard", action="store_true", default=None, help="also write TensorBoard events")

    rest = parser.add_argument_group("as in Caffe")
    _nets.add_net_flags(rest)
    _nets.add_signal_flags(rest)
    _nets.add_rank_flags(parser)


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text}")
    return float(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number that is not negative, got {text}")
    return float(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 1 << 63:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^63 - 1, got {text}")
    return int(text)


def run(args: argparse.Namespace) -> None:
    from minicaffe.training.run import Request, train

    if args.stray:
        cure = "data goes after --data, weights after --weights, and a solver names its own net"
        raise CaffeError(f"train takes one file, so {quoted(args.stray)} needs a flag", help=cure)
    _nets.refuse_weights_with_snapshot(args)
    same = [
        "data",
        "test_data",
        "holdout",
        "batch_size",
        "iterations",
        "lr",
        "seed",
        "weights",
        "level",
        "tensorboard",
    ]
    options = Options(
        **{name: getattr(args, name) for name in same},
        **_preprocessing.given(args),
        settings=args.set,
        snapshot=args.snapshot or None,
        stages=args.stage,
    )
    file = _nets.one_file(args.file, args.solver, "--solver")
    hardware = _nets.hardware(args)
    train(Request(file, options, args.out, args.resume, hardware, args.sigint_effect, args.sighup_effect))
