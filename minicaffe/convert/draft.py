"""A Caffe net under construction, whose blobs get their final names at the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.formats import prototxt
from minicaffe.formats.document import Document
from minicaffe.formats.weights import SavedLayer, write_weights
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter, NetParameter

_LINEAR: tuple[str, ...] = ("Convolution", "Deconvolution", "InnerProduct", "Eltwise", "BatchNorm", "Scale")
# The layers that run in place, and after which. Each of these pairs has the right gradient in Caffe too.
_IN_PLACE = dict.fromkeys(("BatchNorm", "Scale", "ReLU", "ReLU6", "HardSwish", "PReLU"), _LINEAR)
_IN_PLACE["Dropout"] = (*_LINEAR, "ReLU")


@dataclass(eq=False)
class Value:
    """One top."""

    shape: Shape
    batched: bool  # it depends on an input, so that axis 0 may change
    name: str = ""
    internal: bool = True  # a step within one operator, so that nobody knows it by name
    maker: Step | None = field(default=None, repr=False)

    def made_by(self, *types: str) -> Step | None:
        return self.maker if self.maker and self.maker.spec.type in types else None


@dataclass(eq=False)
class Step:
    spec: LayerParameter
    bottoms: Sequence[Value]
    tops: list[Value]
    arrays: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        for top in self.tops:
            top.maker = self


class Converted(NamedTuple):
    net: NetParameter
    weights: list[SavedLayer] | None  # None if the source had none
    outputs: list[str]  # the blob of each of the source's outputs, in their order

    @classmethod
    def of(cls, name: str, steps: Sequence[Step], outputs: list[str], has_weights: bool = True) -> Converted:
        net = NetParameter(name=name, layer=[step.spec for step in steps])
        return cls(net, [SavedLayer(s.spec, s.arrays) for s in steps] if has_weights else None, outputs)

    def load(self) -> Net:
        """The net in TEST, with its weights."""
        net = Net(Document(self.net, "converted.prototxt"), TEST)
        for layer in self.weights or ():
            for blob, array in zip(net.params.get(layer.spec.name, ()), layer.data):
                blob.data[...] = array
        return net

    def save(self, stem: str) -> list[str]:
        """Write `stem`.prototxt and, if there are weights, `stem`.caffemodel. Gives the paths."""
        paths = [f"{stem}.prototxt"]
        if self.weights is not None:
            paths.append(f"{stem}.caffemodel")
            write_weights(paths[1], self.net.name, self.weights)
        prototxt.write(self.net, paths[0])
        return paths


def needed(steps: Sequence[Step], heads: Collection[Value]) -> list[Step]:
    """The Inputs, and the steps that `heads` depend on."""
    live, kept = set(heads), []
    for step in reversed(steps):
        if step.spec.type == "Input" or not live.isdisjoint(step.tops):
            live.update(step.bottoms)
            kept.append(step)
    return kept[::-1]


class Draft:
    def __init__(self, reserved: set[str]) -> None:
        self.steps: list[Step] = []
        self._reserved = reserved  # the source's names, which invented ones must avoid
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def unique(self, name: str, invented: bool = True) -> str:
        """A source may give many operators one name, and Caffe matches weights by name."""
        result = name
        while (
            not result or result in self._taken or (result in self._reserved and (invented or result != name))
        ):
            self._repeats[name] += 1
            result = f"{name}_{self._repeats[name] + 1}"
        self._taken.add(result)
        return result

    def adopt(
        self,
        steps: list[Step],
        name: str,
        results: list[Value],
        main: Step | None = None,
        invented: bool = False,
    ) -> None:
        """Add the layers of one operator. The `main` one, or else the first, and the result take its name."""
        name = self.unique(name, invented)
        for step in steps:
            own = step is (main or steps[0])
            step.spec.name = name if own else self.unique(f"{name}_{step.spec.type.lower()}")
            for top in step.tops:
                top.internal = top not in results
                if len(results) > 1 and not top.internal:
                    top.name = self.unique(f"{name}_{results.index(top)}")
                elif top.internal:
                    top.name = self.unique(f"{name}_part") if own or len(step.tops) > 1 else step.spec.name
                else:
                    top.name = name
        self.steps += steps

    def finish(self, heads: list[Value], names: Sequence[str] = ()) -> tuple[list[Step], list[str]]:
        """The layers, wired so that `heads` are the net's only outputs; and those blobs' names.

        The outputs take `names`, if they are given.
        """
        self.steps = needed(self.steps, heads)
        outputs = self.expose(heads, names)
        shared = self._run_in_place(outputs)
        for step in self.steps:
            step.spec.bottom[:] = [shared.get(value, value).name for value in step.bottoms]
            step.spec.top[:] = [shared.get(value, value).name for value in step.tops]
        steps = sorted(self.steps, key=lambda step: step.spec.type != "Input")
        return steps, [shared.get(value, value).name for value in outputs]

    def expose(self, heads: list[Value], names: Sequence[str]) -> list[Value]:
        """Make `heads`, or copies of them, the only tops that no layer reads."""
        read = {bottom for step in self.steps for bottom in step.bottoms}
        outputs = [
            self._copy(head) if head in read or heads.count(head) > 1 or head.made_by("Input") else head
            for head in heads
        ]
        for head, output, name in zip(heads, outputs, names):
            if head is not output and head.name == name:
                head.name = self.unique(f"{name}_inner")
            output.name, output.internal = name, False
        read |= set(heads)
        if unread := [top for s in self.steps for top in s.tops if top not in read and top not in outputs]:
            self.steps.append(Step(LayerParameter(name=self.unique("silence"), type="Silence"), unread, []))
        return outputs

    def _copy(self, head: Value) -> Value:
        """Caffe's outputs are the blobs that no layer reads."""
        copy = Value(head.shape, head.batched, self.unique(f"{head.name}_output"), internal=False)
        self.steps.append(Step(LayerParameter(name=copy.name, type="Split"), [head], [copy]))
        return copy

    def _run_in_place(self, outputs: list[Value]) -> dict[Value, Value]:
        """For each top that can overwrite its bottom, the value whose name they share."""
        reads = Counter(bottom for step in self.steps for bottom in step.bottoms)
        shared: dict[Value, Value] = {}
        for step in self.steps:
            if step.spec.type not in _IN_PLACE or len(step.bottoms) != 1:
                continue
            (bottom,), (top,) = step.bottoms, step.tops
            first = shared.get(bottom, bottom)
            # An output keeps its name, so nothing that it overwrites may have one.
            named_output = top in outputs and not first.internal
            if reads[bottom] == 1 and bottom.made_by(*_IN_PLACE[step.spec.type]) and not named_output:
                shared[top] = first
                if first.internal:
                    first.name, first.internal = top.name, top.internal
        return shared
