"""Data layers whose items are paired only by their order, such as images and masks in two databases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import combinations, product

from minicaffe.errors import CaffeError, quoted
from minicaffe.graph.node import Node, Version
from minicaffe.layers.base import Source

Fault = tuple[Node, CaffeError]


def mismatches(nodes: Sequence[Node]) -> Iterator[Fault]:
    """For each loss that two sources feed item by item, the reason why they would fall out of step."""
    if sum(isinstance(node.layer, Source) for node in nodes) < 2:
        return
    origins: dict[Version, set[Node]] = {}
    faults: dict[Version, Fault] = {}
    for node in nodes:
        bottoms = [origins[source] for source in node.sources if origins.get(source)]
        fault = next((faults[source] for source in node.sources if source in faults), None)
        is_judge = node.layer.is_loss or node.type == "Accuracy"
        if node.type == "Python":  # which may compare whole batches, as domain adaptation does
            bottoms, fault = [], None
        elif not _stacks_items(node):
            pairs = (_fault(first, second, is_judge) for first, second in combinations(bottoms, 2))
            fault = fault or next(filter(None, pairs), None)
        if fault and (is_judge or any(node.loss_weights)):
            yield fault
            return
        for place in range(len(node.tops)):
            origins[node.index, place] = {node} if isinstance(node.layer, Source) else set().union(*bottoms)
            if fault:
                faults[node.index, place] = fault


def _stacks_items(node: Node) -> bool:
    """Whether it makes one batch of several, whose sources need have nothing to do with each other."""
    tops, bottoms = node.top_shapes, node.bottom_shapes
    return node.type == "Concat" and bool(tops[0] and bottoms[0]) and tops[0][1:] == bottoms[0][1:]


def _fault(firsts: set[Node], seconds: set[Node], compares: bool) -> Fault | None:
    """None if some source on one side keeps in step with some source on the other."""
    if firsts & seconds:
        return None
    pairs = product(*(sorted(side, key=lambda node: node.index) for side in (firsts, seconds)))
    found = [_disagreement(first, second, compares) for first, second in pairs]
    return found[0] if all(found) else None


def _disagreement(first: Node, second: Node, compares: bool) -> Fault | None:
    (ours, our_epoch), (theirs, their_epoch) = _epoch(second), _epoch(first)
    if not (our_epoch and their_epoch):
        return None
    if our_epoch != their_epoch:
        message = (
            f"it has {ours} items, and layer {quoted(first.name)} has {theirs}; "
            "their items are paired in order, so they would drift apart"
        )
        cure = "make both from one list, and give them the same batch size"
        return second, CaffeError(message, help=cure)
    for node, other in (first, second), (second, first):
        if compares and isinstance(node.layer, Source) and node.layer.has_random_order:
            message = f"its order is random, so its items are not paired with those of {quoted(other.name)}"
            return node, CaffeError(
                message, help="remove shuffle and rand_skip, and shuffle both lists alike"
            )
    return None


def _epoch(node: Node) -> tuple[int, Fraction | None]:
    """Its items, and the batches that they make. None if that is unknown, or if every batch is the same."""
    with suppress(CaffeError):  # absent data has been reported already
        count = node.layer.item_count() if isinstance(node.layer, Source) else None
        if count and node.top_shapes[0] and node.top_shapes[0][0] % count:
            return count, Fraction(count, node.top_shapes[0][0])
    return 0, None
