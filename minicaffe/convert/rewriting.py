"""A net with its weights as a list of steps that can be replaced, and back again."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from minicaffe.convert.builder import Builder
from minicaffe.convert.draft import Converted, Draft, Step, Value, needed
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.formats.prototxt import read_net
from minicaffe.graph import Graph
from minicaffe.layers.forks.proposal import Proposal
from minicaffe.proto.caffe_pb2 import TEST

# Gives what stands for a step's tops, or None to leave the step as it is.
Rule = Callable[[Builder, Step], Sequence[Value] | None]


def read_without_python(path: PathLike) -> Document:
    """The net with nothing left for it to import: a Python layer is either built in, or refused."""
    document = read_net(path)
    graph, net = Graph(document, TEST, static=True), copy.deepcopy(document.message)
    for node in graph.nodes:
        if node.type == "Python" and node.origin is not None:
            if not isinstance(node.layer, Proposal):
                raise graph.blame(node, node.layer.onnx_refusal())
            settings = net.layer[node.origin].python_param
            settings.module, settings.layer = Proposal.__module__, Proposal.__name__
    return document.edited(net, list(range(len(net.layer))))


class Rewriting:
    """The TEST form of a net. Layers and blobs keep their names wherever they can."""

    def __init__(
        self, graph: Graph, arrays: Sequence[Sequence[np.ndarray]], follow_batch: bool = True
    ) -> None:
        """`arrays` has the blobs of each node of `graph`."""
        self.name, self.steps = graph.name, []
        self._draft = Draft({node.name for node in graph.nodes} | set(graph.blob_names))
        self._latest: dict[str, Value] = {}
        made: dict[tuple[int, int], Value] = {}
        for node, blobs in zip(graph.nodes, arrays):
            bottoms = [made[source] for source in node.sources]
            if node.origin is None and node.type == "Split":
                made |= {(node.index, place): bottoms[0] for place in range(len(node.tops))}
                continue
            spec = copy.deepcopy(
                node.spec if node.origin is None else graph.document.message.layer[node.origin]
            )
            for field in "include", "exclude", "blobs":
                spec.ClearField(field)
            if node.type == "Crop":  # the graph may have worked out its offsets
                spec.crop_param.CopyFrom(node.spec.crop_param)
                spec.crop_param.ClearField("computed_offset")
            spec.name = self._draft.unique(spec.name, invented=False)
            batched = follow_batch and (node.type == "Input" or any(bottom.batched for bottom in bottoms))
            tops = [Value(shape, batched, name, False) for name, shape in zip(node.tops, node.top_shapes)]
            made |= {(node.index, place): top for place, top in enumerate(tops)}
            self._latest |= zip(node.tops, tops)
            self.steps.append(Step(spec, bottoms, tops, list(blobs)))
        self.outputs = [self._latest[name] for name in graph.outputs]

    @classmethod
    def of(cls, model: Converted, follow_batch: bool = True) -> Rewriting:
        graph = Graph(Document(model.net), TEST)
        stored = {layer.spec.name: layer.data for layer in model.weights or ()}
        result = cls(graph, [stored.get(node.name, []) for node in graph.nodes], follow_batch)
        result.end_at(model.outputs)
        return result

    def end_at(self, blobs: Sequence[str]) -> None:
        for name in blobs:
            if name not in self._latest:
                raise CaffeError(f"the net has no blob {quoted(name)}", help=did_you_mean(name, self._latest))
        self.outputs = [self._latest[name] for name in dict.fromkeys(blobs)]

    def prune(self) -> None:
        """Drop the layers that no output depends on."""
        self.steps = needed(self.steps, self.outputs)

    def readers(self) -> Counter[Value]:
        return Counter([*self.outputs, *(bottom for step in self.steps for bottom in step.bottoms)])

    def apply(self, rule: Rule) -> None:
        steps: list[Step] = []
        replaced: dict[Value, Value] = {}
        for step in self.steps:
            step.bottoms = [replaced.get(bottom, bottom) for bottom in step.bottoms]
            builder = Builder(step.spec.type)
            if (tops := rule(builder, step)) is None:
                steps.append(step)
                continue
            # The layer with the weights, or else the last, has the name of the one that they stand for.
            weighted = [new for new in builder.steps if new.arrays and step.arrays]
            main = next(iter(weighted or builder.steps[::-1]), None)
            for new in builder.steps:
                name = step.spec.name
                new.spec.name = name if new is main else self._draft.unique(f"{name}_{new.spec.type.lower()}")
                for top in new.tops:
                    top.name = self._draft.unique(f"{name}_part") if new is main else new.spec.name
            for old, top in zip(step.tops, tops, strict=True):
                replaced[old] = top
                if not top.made_by("Input") and (top not in step.bottoms or old in self.outputs):
                    top.name, top.internal = old.name, False
            steps += builder.steps
        self.steps, self.outputs = steps, [replaced.get(value, value) for value in self.outputs]

    def finish(self, names: Sequence[str]) -> Converted:
        """The net, whose outputs have `names`."""
        draft = self._draft
        draft.steps = needed(self.steps, self.outputs)
        outputs = draft.expose(self.outputs, names)
        # Of the values with one name, the last keeps it, and those that it overwrites in place.
        reads = Counter(bottom for step in draft.steps for bottom in step.bottoms)
        taken = {top.name for step in draft.steps if step.spec.type == "Input" for top in step.tops}
        settled = {top for step in draft.steps if step.spec.type == "Input" for top in step.tops}
        renamed: dict[Value, str] = {value: value.name for value in outputs}
        taken |= set(renamed.values())
        for step in reversed(draft.steps):
            for place, top in enumerate(step.tops):
                if top not in renamed:
                    keeps = top in settled or top.name not in taken
                    renamed[top] = top.name if keeps else draft.unique(f"{step.spec.name}_out")
                    taken.add(renamed[top])
                bottom = step.bottoms[place] if place < len(step.bottoms) else None
                in_place = step.spec.top[place : place + 1] == step.spec.bottom[place : place + 1]
                if (
                    bottom
                    and in_place
                    and bottom.name == top.name
                    and reads[bottom] == 1
                    and bottom not in settled
                ):
                    renamed[bottom] = renamed[top]
        for step in draft.steps:
            step.spec.bottom[:] = [renamed[value] for value in step.bottoms]
            step.spec.top[:] = [renamed[value] for value in step.tops]
        return Converted.of(self.name, draft.steps, [value.name for value in outputs])
