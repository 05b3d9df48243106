"""Time a net's forward and backward passes, layer by layer.

example:
  minicaffe time models/lenet/net.prototxt --iterations 20 --batch-size 128
"""

from __future__ import annotations

import argparse
import logging

from minicaffe import log
from minicaffe.cli import _nets
from minicaffe.cli._flags import positive
from minicaffe.errors import CaffeError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NET [options]"
    parser.add_argument("file", nargs="?", metavar="NET", help="a net, or a training run's folder")
    for ignored_or_old in "--model", "--weights":
        parser.add_argument(ignored_or_old, help=argparse.SUPPRESS)
    parser.add_argument("--iterations", type=positive, default=50, metavar="N", help="(default: 50)")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="in place of the net's")
    parser.add_argument("--program", action="store_true", help="print what would run, and time nothing")
    _nets.add_phase_flag(parser)
    _nets.add_net_flags(parser)


def run(args: argparse.Namespace) -> None:
    from minicaffe.training import measuring, terminal

    file = _nets.one_file(args.file, args.model, "--model")
    if file is None:
        raise CaffeError("give a net to time", help="see minicaffe time --help")
    with log.only(logging.WARNING) if args.program else terminal.headlines_only():
        _nets.hardware(args).select()
        net = measuring.net_to_time(file, args.batch_size, _nets.net_state(args, args.phase))
        if args.program:
            print("\n".join(map(printable, net.program_text().split("\n"))))
        else:
            measuring.time_passes(net, args.iterations)
