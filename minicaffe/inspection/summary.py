"""What each layer of a net costs: parameters, arithmetic and memory; and how much of the image it sees."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.graph import Graph, Node
from minicaffe.graph.coordinates import footprint_of
from minicaffe.layers.base import Layer

BYTES = 4  # of one value


@dataclass(frozen=True)
class Row:
    """One layer. None stands for what cannot be known without the data."""

    name: str
    type: str
    tops: dict[str, Shape | None]
    parameters: int | None  # without those that an earlier layer shares with it
    flops: int | None
    memory: int | None  # bytes of the tops that are not in place
    receptive_field: Shape | str | None  # or "whole"


def summarize(graph: Graph) -> list[Row]:
    """A row for each layer that the file names."""
    rows, views, tied = [], dict[str, View](), set[str]()
    for node in graph.nodes:
        try:
            with np.errstate(all="raise"):
                view = _view_through(node, [views.get(name, View()) for name in node.bottoms])
        except (ValueError, FloatingPointError):  # a window that its layer refuses
            view = View(math.nan)
        views.update(dict.fromkeys(node.tops, view))
        if node.origin is None:
            continue
        known = node.layer is not None and None not in (*node.bottom_shapes, *node.top_shapes)
        names = [spec.name for spec in node.spec.param] + [""] * len(node.params)
        owned = [param for param, name in zip(node.params, names) if name not in tied]
        tied.update(filter(None, names))
        fresh = [shape for top, shape in zip(node.tops, node.top_shapes) if top not in node.bottoms]
        rows.append(
            Row(
                node.name,
                node.type,
                dict(zip(node.tops, node.top_shapes)),
                sum(math.prod(param.shape) for param in owned)
                if known or not _may_have_blobs(node)
                else None,
                2 * node.layer.multiply_adds(*node.bottom_shapes)
                if known
                else None
                if _may_have_blobs(node)
                else 0,
                None if None in fresh else BYTES * sum(map(math.prod, fresh)),
                _receptive_field(view, node.top_shapes[0]) if node.tops and node.bottoms else None,
            )
        )
    return rows


def totals(rows: list[Row]) -> dict[str, int | None]:
    sums = {}
    for name in "parameters", "flops", "memory":
        column = [getattr(row, name) for row in rows]
        sums[name] = None if None in column else sum(column)
    return sums


def _may_have_blobs(node: Node) -> bool:
    return node.layer is None or type(node.layer).params is not Layer.params


class View(NamedTuple):
    """How many input pixels one value of a blob sees, and how far apart its neighbours lie.

    `side` is infinite once a layer has seen the whole image, and NaN where it cannot be followed.
    """

    side: Any = 1.0
    spacing: Any = 1.0


def _view_through(node: Node, below: list[View]) -> View:
    if not below:
        return View()
    window = footprint_of(node.spec)
    below = below[: window.bottoms] if window else below
    if (window and window.whole) or any(np.isinf(view.side).any() for view in below):
        return View(math.inf)
    if window is None or len({np.size(view.side) for view in below} - {1}) > 1:
        return View(math.nan)
    side, spacing = reduce(np.maximum, (view.side for view in below)), below[0].spacing
    if window.kernel == window.stride == (1,):
        return View(side, spacing)
    if window.axis != 1 or 0 in window.stride:
        return View(math.nan)
    stride = np.array(window.stride)
    if window.transposed:
        return View(side + (np.ceil(window.extent / stride) - 1) * spacing, spacing / stride)
    return View(side + (window.extent - 1) * spacing, spacing * stride)


def _receptive_field(view: View, top: Shape | None) -> Shape | str | None:
    if np.isinf(view.side).any():
        return "whole"
    axes = max(np.size(view.side), 2) if top is None else len(top) - 2
    if np.isnan(view.side).any() or axes < np.size(view.side):
        return None
    return tuple(map(math.ceil, np.broadcast_to(view.side, axes)))
