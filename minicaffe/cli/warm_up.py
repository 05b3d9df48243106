"""Compile the CPU's kernels now, so that a container image can hold them.

With no NET, it compiles what the bundled classifiers need, which serves most others too.

example:
  minicaffe warm-up det1.prototxt det2.prototxt det3.prototxt
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from minicaffe import log
from minicaffe.backends import devices
from minicaffe.cli import _nets
from minicaffe.cli._flags import comma_list
from minicaffe.errors import CaffeError, printable, quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "nets", nargs="*", type=Path, metavar="NET", help="a net, a training run's folder, or a bundled model"
    )
    add("--train", action="store_true", help="for training too")
    add("--solver-type", type=comma_list, metavar="A,B", help="for training with these (default: SGD)")
    add("--precision", choices=devices.PRECISIONS, metavar="P", help="that the nets will run in")
    add("--level", type=int, metavar="N", help="the level that include rules see")
    add("--stage", type=comma_list, default=[], metavar="A,B", help="the stages that they see")


def run(args: argparse.Namespace) -> None:
    from minicaffe.backends.cpu.runtime import kernel_cache
    from minicaffe.training import warming

    folder, state = kernel_cache.writable_folder(), _nets.net_state(args, None)
    if folder is None:
        message = f"cannot write in {quoted(kernel_cache.folders()[0])}, so the kernels would not be kept"
        raise CaffeError(message, help="set NUMBA_CACHE_DIR to another folder, now and when the nets run")
    with log.only(logging.ERROR):
        _nets.hardware(args).select()
        warming.warm_up_common()
        for net in args.nets or map(Path, warming.USUAL):
            print(f"Compiling for {printable(str(net))}", flush=True)
            warming.warm_up_inference(net, state)
            if args.train or args.solver_type:
                warming.warm_up_training(net, state, args.solver_type or ["SGD"])
    print(f"The kernels are in {printable(str(folder))}")
