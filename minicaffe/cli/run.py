"""Run an old Python or shell script unchanged.

It gets minicaffe for `import caffe` and `build/tools/caffe`, the names that NumPy removed, and OpenCV's Caffe
reader. So do the programs that it starts. Everything after SCRIPT goes to the script.

example:
  minicaffe run examples/mnist/train_lenet.sh
  minicaffe run demo.py --cpu
"""

from __future__ import annotations

import argparse
import os

from minicaffe.cli._flags import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("script", metavar="SCRIPT", help="a Python or shell script, or a program on the PATH")
    parser.add_argument("arguments", metavar="ARG", nargs="*", help="its arguments")
    parser.verbatim = "arguments"


def run(args: argparse.Namespace) -> int:
    from minicaffe.legacy import launch

    settings = {
        "OMP_NUM_THREADS": args.threads,
        "GLOG_minloglevel": args.minloglevel,
        "GLOG_log_dir": args.log_dir,
    }
    os.environ.update({name: str(value) for name, value in settings.items() if value not in (None, "")})
    return launch.run(args.script, args.arguments)
