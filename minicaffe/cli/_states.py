"""The flags of the commands that look at a net without running it."""

from __future__ import annotations

import argparse

from minicaffe.cli._flags import comma_list
from minicaffe.formats.document import Document
from minicaffe.inspection.states import states_of
from minicaffe.proto.caffe_pb2 import Phase
from minicaffe.solver.settings import NetChoice


def add_state_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--phase", type=str.upper, choices=Phase.keys(), help=f"default: {default}")
    parser.add_argument("--level", type=int, help="the net's level (default: whichever its rules need)")
    parser.add_argument("--stage", type=comma_list, metavar="A,B", help="its stages (default: likewise)")


def chosen_states(net: Document, args: argparse.Namespace) -> list[NetChoice]:
    return states_of(net, args.phase and Phase.Value(args.phase), args.level, args.stage)


def main_state(net: Document, args: argparse.Namespace) -> NetChoice:
    """The one state to show: TEST, unless the net is only for training."""
    choices = chosen_states(net, args)
    return next(each for each in choices if each.phase == choices[-1].phase)
