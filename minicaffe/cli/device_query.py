"""Describe the GPUs that minicaffe can use.

example:
  minicaffe device-query
"""

from __future__ import annotations

import argparse

from minicaffe import backends
from minicaffe.cli._flags import comma_list
from minicaffe.errors import CaffeError, quoted
from minicaffe.training.terminal import headlines_only, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", default="all", metavar="IDS", help="only these: 0, or 0,1 (default: all)")


def run(args: argparse.Namespace) -> None:
    with headlines_only():
        if not query(args.gpu):
            say(f"There is no GPU to use, so nets run on the CPU, with {backends.thread_count()} threads.")


def query(gpu: str) -> int:
    """Log what Caffe's command does about these GPUs, and give their number."""
    devices = {
        str(number): device for number, device in enumerate(backends.describe_devices() if gpu else [])
    }
    say(f"Querying GPUs {gpu}")
    chosen = list(devices) if gpu == "all" else comma_list(gpu)
    for number in chosen:
        if number not in devices:
            raise CaffeError(f"there is no GPU {quoted(number)}: this machine has {len(devices)} to use")
        for label, value in devices[number].items():
            say(f"{label + ':':<31}{value}")
    return len(chosen)
