"""List a net's layers with their shapes, parameters, FLOPs, memory and receptive fields.

example:
  minicaffe summary models/alexnet/net.prototxt --shape data=1,3,227,227

It needs no data or weights. FLOPs are those of the products with weights in one forward pass of the whole
batch, two for each multiply-add. Memory is that of the tops that are not in place. "?" needs absent data.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import json
import re
import sys

from minicaffe.backends.ops import Shape
from minicaffe.cli._states import add_net_argument, add_state_arguments, main_state
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.graph import Graph
from minicaffe.inspection.states import describe
from minicaffe.inspection.summary import BYTES, Row, summarize, totals
from minicaffe.proto.caffe_pb2 import LayerParameter
from minicaffe.training.nets import fragment_input

HEADINGS = ("Layer", "Type", "Output", "Parameters", "FLOPs", "Memory", "Receptive field")
TEXT_COLUMNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_net_argument(parser)
    add_state_arguments(parser, "TEST, unless the net is only for training")
    what = "the shape of an input or of a data layer's top (default: the first); may be repeated"
    parser.add_argument(
        "--shape", type=_named_shape, action="append", default=[], metavar="[BLOB=]N,C,H,W", help=what
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with memory in bytes")


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, dims = text.rpartition("=")
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*)*", dims):
        raise argparse.ArgumentTypeError(f"must be like data=1,3,224,224, got {quoted(text)}")
    return name, tuple(map(int, re.split("[,x]", dims)))


def run(args: argparse.Namespace) -> int:
    choice = main_state(args)
    loose = fragment_input(choice.document.message.layer)
    if loose is not None and args.shape:
        choice = choice._replace(document=_with_input(choice.document, loose, args.shape[0][1]))
    graph = Graph(*choice, static=True)
    sources = [top for node in graph.nodes if not node.bottoms for top in node.tops]
    given = {name or next(iter(sources), ""): shape for name, shape in args.shape}
    for name in given.keys() - set(sources):
        raise CaffeError(
            f"the net has no input {quoted(name)}",
            help=printable(f"its inputs are {', '.join(sources) or 'none'}"),
        )
    if given:
        graph.infer(_with_same_batch(graph, given) | given)

    rows = summarize(graph)
    sums = totals(rows)
    if args.json:
        layers = list(map(dataclasses.asdict, rows))
        print(
            json.dumps(
                {"name": graph.name, "state": describe(choice), "layers": layers, "totals": sums}, indent=2
            )
        )
    else:
        print(
            printable(f"{graph.name or args.net} ({describe(choice)})"), _table(rows), sep="\n\n", end="\n\n"
        )
        parameters, flops, memory = sums["parameters"], sums["flops"], sums["memory"]
        print(f"Parameters: {_number(parameters)} ({_size(parameters and BYTES * parameters)})")
        print(f"FLOPs:      {_number(flops)} ({_number(flops and flops // 2)} multiply-adds)")
        print(f"Memory:     {_number(memory)} bytes ({_size(memory)})")
    for error in dict.fromkeys(error.render() for error in graph.errors):
        print(error, file=sys.stderr)
    if unknown := [name for name in ([loose] if loose else sources) if graph.shapes.get(name) is None]:
        print(
            printable(f"The data is absent. Give its shape, as in --shape {unknown[0]}=1,3,224,224"),
            file=sys.stderr,
        )
    return int(bool(graph.errors))


def _with_same_batch(graph: Graph, given: dict[str, Shape]) -> dict[str, Shape]:
    """Labels, and the other tops of the same layer, follow the data to its new batch size."""
    name, (size, *_) = next(iter(given.items()))
    old = (graph.shapes[name] or ())[:1]
    source = next(node for node in graph.nodes if name in node.tops)
    tops = zip(source.tops, source.top_shapes)
    return {top: (size, *shape[1:]) for top, shape in tops if shape and shape[:1] == old}


def _with_input(fragment: Document, name: str, shape: Shape) -> Document:
    message = copy.deepcopy(fragment.message)
    layer = LayerParameter(name=name, type="Input", top=[name], input_param={"shape": [{"dim": shape}]})
    message.layer.insert(0, layer)
    return fragment.edited(message, [None, *range(len(fragment.message.layer))])


def _table(rows: list[Row]) -> str:
    cells = [HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    sides = "<" * TEXT_COLUMNS + ">" * len(widths)
    lines = ["  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths)) for row in cells]
    return "\n".join([lines[0], "-" * len(lines[0]), *map(str.rstrip, lines[1:])])


def _cells(row: Row) -> tuple[str, ...]:
    shapes = ("?" if shape is None else shape_text(shape).removeprefix("a ") for shape in row.tops.values())
    counts = ("" if count == 0 else _number(count) for count in (row.parameters, row.flops))
    field = row.receptive_field or ""
    return (
        printable(row.name),
        printable(row.type),
        ", ".join(dict.fromkeys(shapes)),
        *counts,
        "" if row.memory == 0 else _size(row.memory),
        field if isinstance(field, str) else shape_text(field),
    )


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _size(size: int | None) -> str:
    if size is None:
        return "?"
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:,.1f} {' KMG'[power]}iB" if power else f"{size} B"
