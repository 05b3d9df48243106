"""In-place chains that run as one step. Nobody can see the values inside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.graph import Graph, Node
from minicaffe.layers.base import Run
from minicaffe.layers.batch_norm import BatchNorm, Normalization
from minicaffe.layers.convolution import Convolution
from minicaffe.layers.relu import ReLU
from minicaffe.layers.scale import Scale
from minicaffe.proto.caffe_pb2 import TEST

MISSING: Any = object()  # in place of what a layer saves; if backward wants it, the layer runs again alone


class Chain:
    """Consecutive nodes, each of which works in place on the one top of the node before."""

    has_backward = False

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        last = nodes[-1].layer
        self.slope = last.slope if isinstance(last, ReLU) else None

    def forward(
        self, runs: Sequence[Run], bottoms: list[Array], params: list[list[Array]]
    ) -> tuple[Array, list[Any]]:
        """The last node's top, and what each node saves. With `has_backward`, then what the chain saves."""
        raise NotImplementedError

    def normalization(
        self, start: int, runs: Sequence[Run], x: Array, params: list[list[Array]]
    ) -> Normalization:
        """What the BatchNorm and Scale from `start` on do together."""
        first = self.nodes[start].layer
        if not isinstance(first, BatchNorm):
            return Scale.normalization(runs[start], *params[start])
        result = first.normalization(runs[start], x, *params[start])
        scales = [blobs for blobs in params[start + 1 :] if blobs]
        return result.scaled(*scales[0]) if scales else result


Step = Node | Chain


def nodes_of(step: Step) -> Sequence[Node]:
    return step.nodes if isinstance(step, Chain) else [step]


class Rectified(Chain):
    """A layer that applies the ReLU as it writes its top. Backward runs the two apart."""

    def forward(
        self, runs: Sequence[Run], bottoms: list[Array], params: list[list[Array]]
    ) -> tuple[Array, list[Any]]:
        top, saved = self.nodes[0].layer.forward(runs[0], *bottoms, *params[0], slope=self.slope)
        top = top[0] if isinstance(top, list) else top
        return top, [saved, top]


class Folded(Chain):
    """A convolution with fixed statistics and scales multiplied into its weights."""

    def forward(
        self, runs: Sequence[Run], bottoms: list[Array], params: list[list[Array]]
    ) -> tuple[Array, list[Any]]:
        def fold() -> tuple[Array, Array]:
            (w, *bias), after = params[0], self.normalization(1, runs, None, params)
            shift = after.shift + after.scale * bias[0] if bias else after.shift
            return w * after.scale.reshape(-1, *[1] * (w.ndim - 1)), shift

        weights = runs[0].cached("folded", fold)
        (top,), _ = self.nodes[0].layer.forward(runs[0], *bottoms, *weights, slope=self.slope)
        return top, [MISSING] * len(self.nodes)


class Normalized(Chain):
    """BatchNorm, Scale and ReLU, or two of them, in one pass each way beside the statistics."""

    has_backward = True

    def forward(
        self, runs: Sequence[Run], bottoms: list[Array], params: list[list[Array]]
    ) -> tuple[Array, list[Any]]:
        def derive() -> Normalization:
            return self.normalization(0, runs, bottoms[0], params)._replace(slope=self.slope)

        fixed = getattr(self.nodes[0].layer, "frozen", True)
        normalization = runs[0].cached("normalization", derive) if fixed else derive()
        gammas = (blobs[0] for node, blobs in zip(self.nodes, params) if isinstance(node.layer, Scale))
        return normalization.forward(runs[0].ops, bottoms[0]), [
            *[MISSING] * len(self.nodes),
            (bottoms[0], normalization, next(gammas, None)),
        ]

    def backward(self, run: Run, saved: Any, dy: Array) -> tuple[Array | None, list[list[Array | None]], Any]:
        """The bottom's diff, each node's parameter diffs, and a function for the first node's top diff."""
        (x, normalization, gamma), ops = saved, run.ops
        scales = [isinstance(node.layer, Scale) and any(node.needs[1:]) for node in self.nodes]
        dx, *dparams = normalization.backward(ops, x, dy, self.nodes[0].needs[0], any(scales), gamma)
        # A copy, because a solver will change the blob where it lies.
        factor = 1 if gamma is None or isinstance(self.nodes[0].layer, Scale) else gamma + 0

        def top_diff() -> Array:
            zeros = ops.xp.zeros_like(normalization.scale)
            return ops.affine_grad(dy, x, zeros + factor, zeros, zeros, normalization.gate)

        return dx, [dparams if is_scale else [] for is_scale in scales], top_diff


def _is_channel_scale(node: Node) -> bool:
    settings = node.spec.scale_param
    return type(node.layer) is Scale and len(node.bottoms) == 1 and settings.axis == settings.num_axes == 1


def _followers(graph: Graph, first: Node) -> list[Node]:
    """The BatchNorm, Scale and ReLU, in that order, that work in place on the top of `first`."""
    found, last = [], first
    tests = (
        lambda node: type(node.layer) is BatchNorm,
        _is_channel_scale,
        lambda node: type(node.layer) is ReLU and node.layer.slope >= 0,
    )
    for fits in tests:
        for node in graph.nodes[last.index + 1 : last.index + 2]:
            if fits(node) and node.bottom_ids == node.top_ids == last.top_ids and not any(last.loss_weights):
                found.append(last := node)
    return found


def _chain_from(graph: Graph, node: Node) -> Chain | None:
    layer, rest = node.layer, _followers(graph, node)
    if not rest:
        return None
    second = rest[0].layer
    if isinstance(second, ReLU) and layer.absorbs_relu:
        return Rectified([node, *rest])
    convolves = isinstance(layer, Convolution) and not layer.output_axis and layer.settings.axis == 1
    if convolves and layer.absorbs_relu and graph.phase == TEST and getattr(second, "frozen", True):
        return Folded([node, *rest])
    normalizes = (
        type(layer) is BatchNorm and len(node.bottom_shapes[0]) > 1 and not isinstance(second, BatchNorm)
    )
    if normalizes or (_is_channel_scale(node) and isinstance(second, ReLU)):
        return Normalized([node, *rest])
    return None


def find_chains(graph: Graph) -> list[Chain]:
    chains: list[Chain] = []
    for node in graph.nodes:
        if (not chains or node.index > chains[-1].nodes[-1].index) and (chain := _chain_from(graph, node)):
            chains.append(chain)
    return chains
