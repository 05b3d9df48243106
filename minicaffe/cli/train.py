"""Train a net, from a net file or a solver file.

A net with no data layer trains on --data, or else on a bundled sample. One with no loss is
completed, and one with no solver gets defaults. Ctrl-C saves the run, and --resume goes on with it.

example:
  minicaffe train lenet
  minicaffe train resnet18 --pretrained --data photos/ --size 96 --epochs 5
  minicaffe train ssd --data photos_with_boxes/ --size 128 --epochs 30
  minicaffe train net.prototxt --data photos/ --iterations 2000 --set 'type: "Adam"'
  minicaffe train solver.prototxt --weights pretrained.caffemodel
  minicaffe train --resume runs/lenet
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from minicaffe.cli import _nets, _preprocessing
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError, quoted
from minicaffe.training.options import AUGMENTATIONS, BACKBONE, Options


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
    add("--epochs", type=epochs, metavar="N", help="or until the data has been seen so many times")
    add(
        "--patience",
        type=positive,
        metavar="N",
        help="keep the best weights; stop after N tests with no better",
    )
    add("--lr", type=rate, metavar="RATE", help="the base learning rate")
    add("--batch-size", type=positive, metavar="N", help="items in each training batch")
    add("--seed", type=seed, metavar="N", help="of the fillers, the dropout masks and the data's order")
    add("--set", action="append", default=[], metavar="'F: V'", help="any solver field; may be repeated")

    group = parser.add_argument_group("fine-tuning")
    add = group.add_argument
    _preprocessing.add_pretrained_flag(group)
    add("--weights", type=_nets.absolute_list, default=[], metavar="A,B", help="start from these files")
    what = "keep the layers up to this one as they are (default: all but the classifier)"
    add("--freeze", nargs="?", const=BACKBONE, metavar="LAYER", help=what)
    what = f"any of {', '.join(AUGMENTATIONS)}, as in flip,crop=0.5,rotate=10; or none"
    add("--augment", type=augmentations, default=[], metavar="A,B", help=what)
    add(
        "--balance",
        choices=("sampling", "weights", "none"),
        help="make rare classes count as much as the rest",
    )
    add(
        "--label-smoothing",
        type=share,
        metavar="SHARE",
        help="spread this much of each label over all classes",
    )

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


def epochs(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"must be a number above 0, got {text}")
    return float(text)


def augmentations(text: str) -> list[str]:
    kinds = [kind.strip().replace("colour", "color") for kind in comma_list(text)] or ["none"]
    for name, _, amount in (kind.partition("=") for kind in kinds if kinds != ["none"]):
        if name not in AUGMENTATIONS:
            raise argparse.ArgumentTypeError(f"{quoted(name)} is not one of {', '.join(AUGMENTATIONS)}")
        most = 180 if name == "rotate" else 1
        if amount and (name == "flip" or not 0.01 <= float(amount) <= most):
            allowed = "no amount" if name == "flip" else f"an amount from 0.01 to {most}"
            raise argparse.ArgumentTypeError(f"{name} takes {allowed}, got {amount}")
    return kinds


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
    if args.epochs and args.iterations:
        raise CaffeError("give --epochs or --iterations, not both")
    same = [
        "data",
        "test_data",
        "holdout",
        "batch_size",
        "iterations",
        "epochs",
        "patience",
        "lr",
        "seed",
        "weights",
        "pretrained",
        "freeze",
        "augment",
        "balance",
        "label_smoothing",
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
