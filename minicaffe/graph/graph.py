"""Building the graph of a net in one state."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from minicaffe import seeds
from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats.document import Document
from minicaffe.graph import pairing, params, wiring
from minicaffe.graph.crop_offsets import HED, settle_offsets
from minicaffe.graph.node import Node, Version
from minicaffe.layers.base import MANY, Context, Source
from minicaffe.layers.python import UNSIZED, Python
from minicaffe.layers.registry import chosen_fork, class_for
from minicaffe.proto.caffe_pb2 import NetState


class Graph:
    """The layers that a net has in one phase, level and set of stages, connected and given shapes.

    A `static` graph is for looking at: it collects `errors` instead of raising the first, runs no user code,
    and leaves shapes as None where they depend on absent data.
    """

    def __init__(
        self,
        document: Document,
        phase: int,
        level: int = 0,
        stages: Iterable[str] = (),
        static: bool = False,
        seed: int = 0,
        fork: str | None = None,
    ) -> None:
        net = document.message
        self.document, self.static, self.seed = document, static, seed
        self.name: str = net.name
        self.phase = phase
        self.fork: str | None = fork or chosen_fork() or net.fork or None
        self.errors: list[CaffeError] = []
        self.nodes = self._select(NetState(phase=phase, level=level, stage=[*net.state.stage, *stages]))  # type: ignore[arg-type]
        crops = settle_offsets([node.spec for node in self.nodes], as_hed=self.fork == HED)
        self._notes = [(self.nodes[index], warning) for index, warning in crops.items()]
        self.nodes = wiring.with_splits(self.nodes)
        for index, node in enumerate(self.nodes):
            node.index, node.bottoms, node.tops = index, list(node.spec.bottom), list(node.spec.top)
            try:
                self._build(node)
            except CaffeError as error:
                self._report(node, error)
        self.blob_names = wiring.connect(self.nodes, net.layer, phase, self._report)
        self.inputs = [name for node in self.nodes if node.type == "Input" for name in node.tops]
        self.read = {source for node in self.nodes for source in node.sources}
        tops = ((node.index, place, name) for node in self.nodes for place, name in enumerate(node.tops))
        unread = {name for index, place, name in tops if (index, place) not in self.read}
        self.outputs = sorted(unread - {wiring.AUTOMATIC}, key=lambda name: name.encode(errors="replace"))
        self.shapes: dict[str, Shape | None] = {}
        self.infer({}, first=True)
        if not self.errors:
            for fault in pairing.mismatches(self.nodes):
                self._report(*fault)
        params.share_params(self.nodes, self._report)
        self.has_loss = any(any(node.loss_weights) for node in self.nodes)
        if not self.errors:
            wiring.plan_backward(self.nodes, net.force_backward or not self.has_loss)

    def _select(self, state: NetState) -> list[Node]:
        net, nodes = self.document.message, []
        if net.input:
            message = f"input {quoted(net.input[0])} has no shape"
            self._raise(self.document.error(message, "input", 0, help="add input_shape { dim: ... }"))
        for origin, written in enumerate(net.layer):
            if written.include and written.exclude:
                message = "a layer may have include rules or exclude rules, but not both"
                self._raise(self.document.error(message, "layer", origin, "exclude", 0))
            if wiring.is_included(written, state):
                nodes.append(Node(copy.copy(written), origin))
        return nodes

    def _build(self, node: Node) -> None:
        spec = node.spec
        node.loss_weights = [0.0] * len(node.tops)
        if not spec.HasField("phase"):
            spec.phase = self.phase  # type: ignore[assignment]
        cls, doubt = class_for(spec, self.fork)
        if doubt and not self.static:
            raise doubt
        if doubt:
            self._notes.append((node, doubt))
        if cls.is_loss and not node.tops:
            node.tops = [wiring.AUTOMATIC]
        node.loss_weights = [float(cls.is_loss and place == 0) for place in range(len(node.tops))]
        _check_count(node, "bottom", len(node.bottoms), *cls.bottom_count)
        _check_count(node, "top", len(node.tops), *cls.top_count)
        for field, side, count in (
            ("loss_weight", "top", len(node.tops)),
            ("propagate_down", "bottom", len(node.bottoms)),
        ):
            if (given := len(getattr(spec, field))) not in (0, count):
                message = f"{field} is given {given} times, for {count} {side}s"
                raise CaffeError(message, help=f"give it once for each {side}, or not at all", field=(field,))
        node.loss_weights = list(spec.loss_weight) or node.loss_weights
        seed = seeds.derive(self.seed, node.index) if cls.seeded or issubclass(cls, Source) else 0
        node.layer = cls(spec, Context(spec.phase, self.document.folder, seed, self.static))

    def reseed(self, seed: int) -> None:
        """Give the data layers the order that they have in a graph built with `seed`."""
        if seed != self.seed:
            self.seed = seed
            for node in self.nodes:
                if node.layer.seeded:
                    context = dataclasses.replace(node.layer.context, seed=seeds.derive(seed, node.index))
                    node.layer = type(node.layer)(node.spec, context)

    def infer(self, given: Mapping[str, Shape], first: bool = False) -> None:
        """Work out every shape again, with the `given` ones for inputs."""
        shapes: list[Shape | None] = [None] * len(self.blob_names)
        for node in self.nodes:
            bottoms = [shapes[blob] for blob in node.bottom_ids]
            try:
                if node.layer is None or None in bottoms:
                    node.bottom_shapes, node.top_shapes = bottoms, [None] * len(node.tops)
                else:
                    if first and isinstance(node.layer, Python):
                        node.layer.bottom_fills = list(map(self._fill, node.sources))
                    node.accept(bottoms)  # type: ignore[arg-type]
                if first and node.layer:
                    params.check_params(node)
            except CaffeError as error:
                if self.static and isinstance(error, MissingData):
                    self._notes.append((node, error))
                else:
                    self._report(*self._unsized_source(node) or (node, error))
                node.bottom_shapes, node.top_shapes = bottoms, [None] * len(node.tops)
            if not node.bottoms:
                node.top_shapes = [given.get(name, shape) for name, shape in zip(node.tops, node.top_shapes)]
            for blob, shape in zip(node.top_ids, node.top_shapes):
                shapes[blob] = shape
        self.shapes = dict(zip(self.blob_names, shapes))

    def _fill(self, value: Version) -> Any:
        """What a top holds before the first pass."""
        node = self.nodes[value[0]]
        if node.type == "Split":
            return self._fill(node.sources[0])
        return node.layer.top_fills[value[1]] if node.layer.top_fills else 0.0

    def _unsized_source(self, node: Node) -> tuple[Node, CaffeError] | None:
        """The Python layer that is to blame if a bottom of `node` has no size, and its error."""
        for source, place in node.sources:
            maker = self.nodes[source]
            if isinstance(maker.layer, Python) and place in maker.layer.unsized_tops:
                return self._unsized_source(maker) or (maker, maker.layer.unsized_error(place))
            if maker.top_shapes[place] == UNSIZED and (found := self._unsized_source(maker)):
                return found
        return None

    @property
    def warnings(self) -> list[CaffeError]:
        notes = self._notes + [
            (node, note) for node in self.nodes if node.layer for note in node.layer.warnings
        ]
        return [self.blame(node, note) for node, note in sorted(notes, key=lambda pair: pair[0].index)]

    def blame(self, node: Node, error: CaffeError) -> CaffeError:
        """`error`, with the layer's name and its place in the file."""
        if error.layer is None:
            error.layer = node.name
        if error.position is None and node.origin is not None:
            error.position = self.document.locate("layer", node.origin, *error.field)
        return error

    def _report(self, node: Node, error: CaffeError) -> None:
        self._raise(self.blame(node, error))

    def _raise(self, error: CaffeError) -> None:
        if not self.static:
            raise error
        self.errors.append(error)


def _check_count(node: Node, side: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        wanted = (
            f"at least {least}" if most == MANY else str(least) if least == most else f"{least} to {most}"
        )
        plural = "" if (least if most == MANY else most) == 1 else "s"
        message = f"{node.type} takes {wanted} {side}{plural}, but has {count}"
        raise CaffeError(message, field=(side, most) if count > most else ("type",))
