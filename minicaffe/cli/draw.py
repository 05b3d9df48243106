"""Draw a net as a picture.

example:
  minicaffe draw models/alexnet/net.prototxt -o alexnet.svg
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from minicaffe.cli._states import add_net_argument, add_state_arguments, main_state
from minicaffe.errors import printable
from minicaffe.graph import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_net_argument(parser)
    what = "a file ending in .svg, .png, .pdf or .dot (default: the net's name, with .svg)"
    parser.add_argument("-o", "--out", "--output", type=Path, metavar="PICTURE", help=what)
    add_state_arguments(parser, "TEST, unless the net is only for training")
    directions = ("TB", "BT", "LR", "RL")
    parser.add_argument(
        "--rankdir", type=str.upper, choices=directions, default="TB", help="default: top to bottom"
    )


def run(args: argparse.Namespace) -> None:
    from minicaffe import draw

    graph = Graph(*main_state(args), static=True)
    out = args.out or Path(f"{args.net.resolve().stem}.svg")
    draw.save(draw.overview(graph, args.rankdir), out)
    for error in graph.errors:  # a picture of a broken net helps to mend it
        print(error.render("warning"), file=sys.stderr)
    print(f"Wrote {printable(str(out))}")
