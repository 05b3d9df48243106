"""Rewrite an old net, solver or weights file in the modern syntax.

example:
  minicaffe upgrade old_deploy.prototxt deploy.prototxt

Every command reads old files as they are, so this is for editing one, or for other tools. Comments are lost.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats import binary, prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.paths import atomic_write
from minicaffe.proto.caffe_pb2 import NetParameter


def _upgraded_weights(path: str) -> bytes:
    from minicaffe.formats.weights import (
        upgraded_weights,
    )  # NumPy would double the time that a prototxt takes

    return upgraded_weights(path)


def _settle_offsets(net: NetParameter, as_hed: bool) -> dict[int, CaffeError]:
    if not any("Crop" in layer.type or layer.HasField("crop_param") for layer in net.layer):
        return {}
    from minicaffe.graph.crop_offsets import settle_offsets  # which imports every layer

    return settle_offsets(net.layer, as_hed=as_hed)


# Caffe's three tools each take one kind of file, and exit with 2 if they cannot read it.
_CAFFE_TOOLS: dict[str, Callable[[str], Document | bytes]] = {
    "upgrade_net_proto_text": prototxt.read_net,
    "upgrade_net_proto_binary": _upgraded_weights,
    "upgrade_solver_proto_text": prototxt.read_solver,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a net, a solver or a .caffemodel")
    parser.add_argument("output", metavar="OUT", help="where to write it; may be IN")
    what = "give each Crop that has no crop_param the offsets that HED's fork computes"
    parser.add_argument("--crop-offsets", action="store_true", help=what)


def run(args: argparse.Namespace) -> int:
    tool = _CAFFE_TOOLS.get(args.command.replace("-", "_"))
    try:
        upgraded = (tool or _read)(args.input)
    except CaffeError as error:
        print(error.render(), file=sys.stderr)
        return 2 if tool else 1
    if isinstance(upgraded, Document) and isinstance(upgraded.message, NetParameter):
        for index, doubt in _settle_offsets(upgraded.message, args.crop_offsets).items():
            warning = upgraded.error(doubt.message, "layer", index, *doubt.field, help=doubt.help)
            print(warning.render("warning"), file=sys.stderr)
    elif args.crop_offsets:
        raise CaffeError(f"--crop-offsets applies to a net's prototxt, which {quoted(args.input)} is not")
    if isinstance(upgraded, Document):
        prototxt.write(upgraded.message, args.output)
    else:
        with atomic_write(args.output) as file:
            file.write(upgraded)
    print(f"Wrote {printable(args.output)}", file=sys.stderr)
    return 0


def _read(path: str) -> Document | bytes:
    return _upgraded_weights(path) if binary.is_binary(path) else prototxt.read(path)
