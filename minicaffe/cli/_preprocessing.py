"""The flags that say how images are prepared, which `train`, `test` and `predict` share."""

from __future__ import annotations

import argparse
import os
from fractions import Fraction
from typing import Any

from minicaffe.cli._flags import positive
from minicaffe.training.options import PREPROCESSING


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("preprocessing, in this order").add_argument
    add("--rgb", dest="order", action="store_const", const="RGB", help="red comes first")
    add("--bgr", dest="order", action="store_const", const="BGR", help="blue does (the default)")
    add("--size", type=size, metavar="H[,W]", help="resize to this, not to the input's size")
    add("--crop", type=positive, metavar="N", help="cut a square: from the centre, but at random in training")
    add("--mean", type=mean, help="subtract V, or V,V,V, or a .binaryproto or .npy image")
    add("--std", type=numbers, metavar="V[,V,V]", help="divide by this")
    add("--scale", type=number, help="multiply by this, such as 0.017 or 1/255")


def add_pretrained_flag(parser: argparse._ActionsContainer) -> None:
    what = "give resnet18, resnet50, mobilenet_v2, mobilenet_v3_small or ssd its ImageNet weights"
    parser.add_argument("--pretrained", action="store_true", default=None, help=what)


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in PREPROCESSING}


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except ArithmeticError:
        raise ValueError(text) from None


def numbers(text: str) -> list[float]:
    return [number(value) for value in text.split(",")]


def size(text: str) -> list[int]:
    return [int(side) for side in text.replace("x", ",").split(",")]


def mean(text: str) -> list[float] | str:
    try:
        return numbers(text)
    except ValueError:
        return os.path.abspath(text)
