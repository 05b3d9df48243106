"""Flags that the commands for training, testing and timing share."""

from __future__ import annotations

import argparse
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from minicaffe.backends.devices import PRECISIONS, Hardware
from minicaffe.cli._flags import comma_list, positive
from minicaffe.errors import CaffeError

if TYPE_CHECKING:
    from minicaffe.proto.caffe_pb2 import NetState

EFFECTS = ("stop", "snapshot", "none")


def add_gpu_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--gpu", metavar="IDS", help="run on these GPUs: 0, or 0,1, or all")
    parser.add_argument("--precision", choices=PRECISIONS, metavar="P", help=", ".join(PRECISIONS))


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "training on several hosts, unless srun or mpirun starts them"
    ).add_argument
    add("--coordinator", metavar="HOST:PORT", help="where rank 0 listens")
    add("--rank", type=int, metavar="N", help="of this process, from 0")
    add("--ranks", type=positive, metavar="N", help="how many processes there are")


def hardware(args: argparse.Namespace) -> Hardware:
    return Hardware(*(getattr(args, field.name, None) for field in dataclasses.fields(Hardware)))


def add_net_flags(parser: argparse._ActionsContainer) -> None:
    add_gpu_flags(parser)
    parser.add_argument("--level", type=int, metavar="N", help="the level that include rules see")
    what = "the stages that they see"
    parser.add_argument("--stage", type=comma_list, default=[], metavar="A,B", help=what)


def add_signal_flags(parser: argparse._ActionsContainer) -> None:
    for name, default in ("sigint", "stop"), ("sighup", "snapshot"):
        what = f"what {name.upper()} does: stop, snapshot or none (default: {default})"
        parser.add_argument(f"--{name}-effect", choices=EFFECTS, default=default, metavar="X", help=what)


def add_phase_flag(parser: argparse._ActionsContainer) -> None:
    what = "TRAIN (the default) or TEST"
    parser.add_argument("--phase", type=str.upper, choices=("TRAIN", "TEST", ""), metavar="PHASE", help=what)


def net_state(args: argparse.Namespace, phase: str | None) -> NetState:
    from minicaffe.proto.caffe_pb2 import NetState

    return NetState(phase=phase or "TRAIN", level=args.level or 0, stage=args.stage)


def absolute(text: str) -> str | None:
    """The argparse type of a path that is kept for later. An empty one is none, as in Caffe."""
    return os.path.abspath(text) if text else None


def absolute_list(text: str) -> list[str]:
    return list(map(os.path.abspath, comma_list(text)))


def one_file(operand: str | None, flag: str | None, name: str) -> Path | None:
    """The file, which may be an operand or, as in Caffe, the value of a flag."""
    if operand and flag:
        raise CaffeError(f"give the file either by itself or with {name}, not both")
    return Path(file) if (file := operand or flag) else None


def refuse_weights_with_snapshot(args: argparse.Namespace) -> None:
    if args.snapshot and args.weights:
        raise CaffeError("give --snapshot to resume or --weights to fine-tune, not both")
