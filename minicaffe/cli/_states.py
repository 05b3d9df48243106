"""The flags of the commands that look at a net without running it."""

from __future__ import annotations

import argparse
from pathlib import Path

from minicaffe.cli._flags import comma_list
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.inspection.states import states_of
from minicaffe.proto.caffe_pb2 import NetParameter, Phase
from minicaffe.solver import settings
from minicaffe.solver.settings import NetChoice
from minicaffe.training.models import NET, SOLVER, file_meant


def add_state_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--phase", type=str.upper, choices=Phase.keys(), help=f"default: {default}")
    parser.add_argument("--level", type=int, help="the net's level (default: whichever its rules need)")
    parser.add_argument("--stage", type=comma_list, metavar="A,B", help="its stages (default: likewise)")


def chosen_states(net: Document, args: argparse.Namespace) -> list[NetChoice]:
    return states_of(net, args.phase and Phase.Value(args.phase), args.level, args.stage)


def add_net_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", metavar="NET", type=Path, help="a net, its solver, or a run's folder")


def main_state(args: argparse.Namespace) -> NetChoice:
    """The one state of `args.net` to show: TEST, unless the net is only for training."""
    document = prototxt.read(file_meant(args.net, (NET, SOLVER)))
    if isinstance(document.message, NetParameter):
        choices = chosen_states(document, args)
    else:
        choices = _states_in_solver(document, args)
    return next(each for each in choices if each.phase == choices[-1].phase)


def _states_in_solver(solver: Document, args: argparse.Namespace) -> list[NetChoice]:
    if not any(map(solver.message.HasField, settings.TRAIN_NET_FIELDS)):
        raise CaffeError(f"the solver {quoted(solver.path)} names no net")
    choices = [each for each in settings.nets(solver) if args.phase in (None, Phase.Name(each.phase))]
    if not choices:
        raise CaffeError(f"the solver {quoted(solver.path)} has no {args.phase} net")
    given = {"level": args.level, "stages": args.stage}
    return [each._replace(**{k: v for k, v in given.items() if v is not None}) for each in choices]
