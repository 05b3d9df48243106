"""Which layers a net has in one state, how they connect, and which of them run backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.graph.node import Node, Version
from minicaffe.proto.caffe_pb2 import LayerParameter, NetState, NetStateRule, Phase

Report = Callable[[Node, CaffeError], None]
AUTOMATIC = "(automatic)"  # the top of a loss layer that names none


def _matches(rule: NetStateRule, state: NetState) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or rule.min_level <= state.level)
        and (not rule.HasField("max_level") or rule.max_level >= state.level)
        and all(stage in state.stage for stage in rule.stage)
        and not any(stage in state.stage for stage in rule.not_stage)
    )


def is_included(spec: LayerParameter, state: NetState) -> bool:
    if spec.include:
        return any(_matches(rule, state) for rule in spec.include)
    return not any(_matches(rule, state) for rule in spec.exclude)


def with_splits(nodes: Sequence[Node]) -> list[Node]:
    """Add a Split, under Caffe's names, after each value that is used more than once."""
    latest: dict[str, Version] = {}
    readers: dict[Version, list[tuple[Node, int]]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for place, name in enumerate(node.spec.bottom):
            if name in latest:
                readers[latest[name]].append((node, place))
        latest.update((name, (index, place)) for place, name in enumerate(node.spec.top))
    result = []
    for index, node in enumerate(nodes):
        result.append(node)
        weights = node.spec.loss_weight
        for place, name in enumerate(node.spec.top):
            weight = weights[place] if place < len(weights) else 0
            uses = len(readers[index, place]) + bool(weight)
            if uses < 2:
                continue
            split = LayerParameter(name=f"{name}_{node.name}_{place}_split", type="Split", bottom=[name])
            split.top.extend(f"{split.name}_{k}" for k in range(uses))
            for (reader, bottom), top in zip(readers[index, place], split.top[bool(weight) :]):
                reader.spec.bottom[bottom] = top
            if weight:
                split.loss_weight.extend([weight] + [0] * (uses - 1))
                weights[place] = 0
            result.append(Node(split, None))
    return result


def connect(
    nodes: Sequence[Node], everything: Sequence[LayerParameter], phase: int, report: Report
) -> list[str]:
    """Give each node its blobs, and return their names."""
    names: list[str] = []
    known: dict[str, tuple[int, Version]] = {}
    for node in nodes:
        for place, name in enumerate(node.bottoms):
            if name not in known:
                cure = _missing_bottom(name, node, everything, phase) or did_you_mean(name, known)
                message = f"bottom {quoted(name)} is not the top of any earlier layer"
                cure = cure or "add an Input or data layer that makes it"
                report(node, CaffeError(message, help=cure, field=("bottom", place)))
                known[name] = len(names), (-1, 0)
                names.append(name)
            node.bottom_ids.append(known[name][0])
            node.sources.append(known[name][1])
        for place, name in enumerate(node.tops):
            if node.bottoms[place : place + 1] == [name]:
                blob = known[name][0]
            else:
                if name in known and name != AUTOMATIC and known[name][1][0] >= 0:
                    report(node, _made_twice(name, node, place, nodes[known[name][1][0]], everything))
                blob = len(names)
                names.append(name)
            node.top_ids.append(blob)
            known[name] = blob, (node.index, place)
    return names


def _missing_bottom(name: str, node: Node, everything: Sequence[LayerParameter], phase: int) -> str | None:
    for index, spec in enumerate(everything):
        if name in spec.top and name not in spec.bottom:
            maker = f"layer {quoted(spec.name)} makes it"
            if node.origin is not None and index > node.origin:
                return f"{maker}, but comes later: layers run in the order of the file"
            return f"{maker}, but its rules leave it out of this {Phase.Name(phase)} net"
    return None


def _made_twice(
    name: str, node: Node, place: int, maker: Node, everything: Sequence[LayerParameter]
) -> CaffeError:
    cure = "give this top another name"
    if node.origin is not None and everything[node.origin].bottom[place : place + 1] == [name]:
        cure = f"a layer cannot work in place on a blob that has another use, so {cure}"
    message = f"top {quoted(name)} is already made by layer {quoted(maker.name)}"
    return CaffeError(message, help=cure, field=("top", place))


def plan_backward(nodes: Sequence[Node], force: bool) -> None:
    """Set `runs_backward` and `needs`. A diff is needed on the way from a loss to a learned blob."""
    learns: set[int] = set()
    for node in nodes:
        allowed = [place not in node.layer.fixed_bottoms for place in range(len(node.bottoms))]
        params = [param.learned and (force or rate != 0) for param, rate in zip(node.params, node.lr_mults)]
        reached = [force or blob in learns for blob in node.bottom_ids]
        asked = reached if force else list(node.spec.propagate_down) or reached
        node.needs = [a and b for a, b in zip(allowed, asked)] + params
        node.runs_backward = force or any(reached) or any(params)
        if node.runs_backward:
            learns.update(node.top_ids)
    if force:
        return
    under_loss: set[Version] = set()
    cut_off: set[Version] = set()
    for node in reversed(nodes):
        tops = [(node.index, place) for place in range(len(node.tops))]
        counts = any(node.loss_weights) or not under_loss.isdisjoint(tops)
        if not counts or (cut_off.issuperset(tops) and not any(node.loss_weights)):
            node.runs_backward, node.needs = False, [False] * len(node.needs)
        if counts:
            under_loss.update(node.sources)
        cut_off.update(source for source, needed in zip(node.sources, node.needs) if not needed)


def needs_for(nodes: Sequence[Node], wanted: Collection[int]) -> list[list[bool]]:
    """Each node's `needs`, widened so that the `wanted` blobs get their diffs as well."""
    needs = [list(node.needs) for node in nodes]
    reached = {
        blob
        for node in nodes
        for blob, needed in zip(node.bottom_ids, node.needs)
        if blob in wanted and not needed
    }
    for node in nodes:
        is_a_dead_end = node.layer.script is not None and not (node.runs_backward or any(node.loss_weights))
        for part, blob in enumerate(node.bottom_ids):
            is_allowed = part not in node.layer.fixed_bottoms and all(
                node.spec.propagate_down[part : part + 1]
            )
            if blob in reached and is_allowed and not (is_a_dead_end and not _is_read(nodes, node)):
                needs[node.index][part] = True
                reached.update(node.top_ids)
    return needs


def _is_read(nodes: Sequence[Node], node: Node) -> bool:
    return any(source == node.index for later in nodes[node.index + 1 :] for source, _ in later.sources)
