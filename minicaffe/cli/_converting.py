"""What the commands that write a prototxt and a caffemodel share."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable

from minicaffe.errors import CaffeError, quoted


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    what = "write NAME.prototxt and NAME.caffemodel"
    parser.add_argument("-o", "--output", "--out", required=True, metavar="NAME", help=what)


def add_stock_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stock", action="store_true", help="use only BVLC Caffe 1.0's layers and fields")


def stem(output: str, default: str, sources: Iterable[str | os.PathLike[str]] = ()) -> str:
    """The path that -o stands for, less the suffixes. In a folder, the files are named `default`."""
    path = output.removesuffix(".prototxt").removesuffix(".caffemodel")
    if os.path.isdir(path) and path.endswith(("/", os.sep, ".")):
        path = os.path.join(path, default)
    refuse_overwriting([f"{path}.prototxt", f"{path}.caffemodel"], sources)
    return path


def refuse_overwriting(
    targets: Iterable[str | os.PathLike[str]], sources: Iterable[str | os.PathLike[str]]
) -> None:
    read = list(filter(os.path.exists, sources))
    if any(os.path.samefile(target, source) for target in filter(os.path.exists, targets) for source in read):
        raise CaffeError("the model would overwrite a file that it is made from", help="choose another -o")


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    """The argparse type of --shape: an input's name, which may be empty, and its sizes."""
    name, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[,x]\s*", sizes.strip("()[] "))
    if not all(part.isdecimal() and 0 < int(part) < 1 << 31 for part in parts):
        raise argparse.ArgumentTypeError(f"must be sizes above 0 such as 1,3,224,224, got {quoted(text)}")
    return name, tuple(map(int, parts))
