"""The blobs that layers own: their settings, their fillers, and which are shared."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from minicaffe.errors import CaffeError, FieldPath, quoted, shape_text
from minicaffe.graph.node import Node
from minicaffe.graph.wiring import Report
from minicaffe.layers import fillers
from minicaffe.proto.caffe_pb2 import FillerParameter, ParamSpec


def written_fillers(node: Node) -> Iterator[tuple[FieldPath, FillerParameter]]:
    """The fillers that the layer's definition spells out and that its blobs use, or may use."""
    used = [param.filler for param in node.params]
    for group, settings in node.spec.ListFields():
        if group.name.endswith("_param"):
            for field, value in settings.ListFields():
                if isinstance(value, FillerParameter) and (value in used or None in node.bottom_shapes):
                    yield (group.name, field.name), value


def starts_as_intended(node: Node) -> bool:
    """Whether the definition alone fixes the layer's blobs, so that no weights file need have them."""
    written = [filler for _, filler in written_fillers(node) if filler.ListFields()]
    explicit = node.params[0].filler in written and all(f.type in fillers.DETERMINISTIC for f in written)
    return explicit or bool(node.spec.blobs)


def lacks_filler(node: Node) -> bool:
    """Whether the layer's weight matrix starts at zero only because no filler was given."""
    if None in node.bottom_shapes and node.layer and not node.spec.blobs:
        filler = node.layer.weight_filler
        return (
            filler is not None and not filler.ListFields() and not any(blob.name for blob in node.spec.param)
        )
    if not node.params or node.spec.blobs or node.owners[0] != (node.index, 0):
        return False
    weights = node.params[0]
    return len(weights.shape) > 1 and weights.filler is not None and not weights.filler.ListFields()


def zero_weights_warning() -> CaffeError:
    message = "its weights start at zero for want of a filler, so the net may never learn"
    return CaffeError(message, help='add weight_filler { type: "xavier" }, or load weights')


def check_params(node: Node) -> None:
    count = len(node.params)
    if len(node.spec.param) > count and None not in node.bottom_shapes:
        message = f"there are {len(node.spec.param)} param entries, but the layer has {count} blobs"
        raise CaffeError(
            message,
            help="remove the extra entries; without a bias there is one blob fewer",
            field=("param", count),
        )
    for path, filler in written_fillers(node):
        if filler.HasField("std") and filler.type in ("xavier", "msra"):
            node.layer.warn(f"{path[0]}.{path[1]}.std", f"std has no effect on the {filler.type} filler")
        try:
            for shape in [p.shape for p in node.params if p.filler == filler] or [(1, 1, 1, 1)]:
                fillers.check(filler, shape)
        except CaffeError as error:
            error.field = path + error.field
            raise


def share_params(nodes: Sequence[Node], report: Report) -> None:
    """Set each node's `owners`, `lr_mults` and `decay_mults`."""
    groups: dict[str | tuple[int, int], list[tuple[Node, int, ParamSpec]]] = {}
    for node in nodes:
        for place in range(len(node.params)):
            spec = node.spec.param[place] if place < len(node.spec.param) else ParamSpec()
            groups.setdefault(spec.name or (node.index, place), []).append((node, place, spec))
        count = len(node.params)
        node.owners, node.lr_mults, node.decay_mults = [(0, 0)] * count, [1.0] * count, [1.0] * count
    for sharers in groups.values():
        owner, slot, _ = sharers[0]
        settings = ParamSpec()
        for node, place, spec in sharers:
            if problem := _disagreement(node.params[place].shape, spec, owner.params[slot].shape, settings):
                message = f"it shares blob {quoted(spec.name)} with layer {quoted(owner.name)}, but {problem}"
                report(node, CaffeError(message, field=("param", place)))
            settings.MergeFrom(spec)
        for node, place, _ in sharers:
            node.owners[place] = (owner.index, slot)
            node.lr_mults[place] = settings.lr_mult if node.params[place].learned else 0.0
            node.decay_mults[place] = settings.decay_mult


def _disagreement(
    shape: tuple[int, ...], spec: ParamSpec, shared: tuple[int, ...], settings: ParamSpec
) -> str | None:
    if shape != shared and (spec.share_mode == ParamSpec.STRICT or math.prod(shape) != math.prod(shared)):
        return f"needs {shape_text(shape)} where that has {shape_text(shared)}"
    for name in ("lr_mult", "decay_mult"):
        if spec.HasField(name) and settings.HasField(name) and getattr(spec, name) != getattr(settings, name):
            return f"its {name} is {getattr(spec, name):g}, not {getattr(settings, name):g}"
    return None
