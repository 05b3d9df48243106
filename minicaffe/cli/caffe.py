"""Caffe's own command, for the scripts that call it. `minicaffe` does more.

commands:
  train           train or fine-tune a net
  test            score a net
  time            time a net's layers
  device_query    describe GPUs

example:
  caffe train -solver solver.prototxt -weights pretrained.caffemodel
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence

from minicaffe import __version__
from minicaffe.cli import _nets
from minicaffe.cli._flags import Parser, comma_list, positive
from minicaffe.cli._running import execute, exit_status
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats import command_lines
from minicaffe.log import logger
from minicaffe.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def _dispatch(words: Sequence[str]) -> int | None:
    # As in Caffe, every command takes every flag, and ignores those that are not its own.
    version = f"caffe version {__version__}\nThat is the interface which minicaffe {VERSION} provides."
    parser = Parser("caffe", __doc__, version, usage="caffe COMMAND [flags]")
    add = parser.add_argument
    add("command", nargs="?", help=argparse.SUPPRESS)
    add("--solver", metavar="FILE", help="train: the solver")
    add("--model", metavar="FILE", help="test, time: the net")
    add("--weights", type=comma_list, default=[], metavar="A,B", help="train, test: weights to load")
    add("--snapshot", metavar="STATE", help="train: resume from this .solverstate file")
    add("--iterations", type=positive, default=50, metavar="N", help="test, time: batches (default: 50)")
    _nets.add_phase_flag(parser)
    _nets.add_net_flags(parser)
    _nets.add_signal_flags(parser)
    _nets.add_rank_flags(parser)
    args = parser.parse(words)
    if args.command is None:
        parser.print_help()
        return 1
    if args.command not in _COMMANDS:
        cure = did_you_mean(args.command, _COMMANDS) or f"use one of {', '.join(_COMMANDS)}"
        raise CaffeError(f"unknown command {quoted(args.command)}", help=cure)
    args.log_dir = args.log_dir or tempfile.gettempdir()
    return execute(_logging_failure, args)


def _logging_failure(args: argparse.Namespace) -> int:
    """The programs that drive Caffe look for the cause of a failure in an F line."""
    try:
        _COMMANDS[args.command](args)
    except CaffeError as error:
        logger.critical("%s", error)
        return 1
    return 0


def _require(args: argparse.Namespace, *flags: str) -> None:
    for flag in flags:
        if not getattr(args, flag):
            raise CaffeError(f"caffe {args.command} needs -{flag}")


def _train(args: argparse.Namespace) -> None:
    from minicaffe.formats.prototxt import read_solver
    from minicaffe.training import solving
    from minicaffe.training.options import Options
    from minicaffe.training.plan import with_options

    _require(args, "solver")
    _nets.refuse_weights_with_snapshot(args)
    options = Options(weights=args.weights, level=args.level or 0, stages=args.stage)
    document, hardware = with_options(read_solver(args.solver), options), _nets.hardware(args)
    solving.choose_devices(document, hardware)
    solver = solving.build(document, None, args.snapshot)
    solving.solve(solver, args.sigint_effect, args.sighup_effect)
    if solver.stopped_early and solver.last_snapshot:
        flags = {"solver": args.solver, "snapshot": solver.last_snapshot[1]}
        flags |= {"level": args.level, "stage": ",".join(args.stage)}
        words = [word for name, value in flags.items() if value for word in (f"-{name}", str(value))]
        logger.info("To go on: caffe train %s", command_lines.join(words + hardware.flags()))
    logger.info("Optimization Done.")


def _test(args: argparse.Namespace) -> None:
    from minicaffe.net import Net
    from minicaffe.proto.caffe_pb2 import TEST
    from minicaffe.training.measuring import score

    _require(args, "model", "weights")
    _nets.hardware(args).select()
    net = Net(args.model, TEST, args.level or 0, args.stage)
    for path in args.weights:
        net.copy_from(path)
    net.require_weights()
    score(net, args.iterations)


def _time(args: argparse.Namespace) -> None:
    from minicaffe.net import Net
    from minicaffe.training.measuring import time_passes

    _require(args, "model")
    _nets.hardware(args).select()
    state = _nets.net_state(args, args.phase)
    time_passes(Net(args.model, state.phase, state.level, state.stage), args.iterations)


def _device_query(args: argparse.Namespace) -> None:
    from minicaffe.cli.device_query import query

    query(args.gpu or "")


_COMMANDS = {"train": _train, "test": _test, "time": _time, "device_query": _device_query}
