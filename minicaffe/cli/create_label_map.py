"""Write SSD's label map, from a list of class names.

Each line of LIST has a name, and may have its number and then a name to show.

example:
  minicaffe create-label-map --include-background names.txt labelmap.prototxt
"""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("listing", metavar="LIST", type=Path, help="the list of names")
    parser.add_argument("out", metavar="OUT", type=Path, help="the label map to write")
    parser.add_argument("--include-background", action="store_true", help="begin with a class 0 of that name")
    parser.add_argument(
        "--delimiter", default=" ", metavar="CHARS", help="what parts the fields (default: a space)"
    )


def run(args: argparse.Namespace) -> None:
    from minicaffe.data.annotated_sets import label_map
    from minicaffe.formats import prototxt

    prototxt.write(label_map(args.listing, args.include_background, args.delimiter), args.out)
