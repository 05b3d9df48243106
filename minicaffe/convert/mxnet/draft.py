"""A Caffe net under construction, whose blobs get their final names at the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.proto.caffe_pb2 import LayerParameter

_LINEAR = ("Convolution", "Deconvolution", "InnerProduct", "Eltwise", "BatchNorm", "Scale")
# The layers that run in place, and after which. Each of these pairs has the right gradient in Caffe too.
_IN_PLACE = dict.fromkeys(("BatchNorm", "Scale", "ReLU", "PReLU"), _LINEAR) | {"Dropout": (*_LINEAR, "ReLU")}


@dataclass(eq=False)
class Value:
    """One top."""

    shape: Shape
    batched: bool  # it depends on an input, so that axis 0 may change
    name: str = ""
    internal: bool = True  # a step within one MXNet operator, so that nobody knows it by name


@dataclass
class Step:
    spec: LayerParameter
    bottoms: Sequence[Value]
    tops: list[Value]
    arrays: list[np.ndarray] = field(default_factory=list)


class Draft:
    def __init__(self, reserved: set[str]) -> None:
        self.steps: list[Step] = []
        self._reserved = reserved  # MXNet's names, which invented ones must avoid
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def unique(self, name: str, invented: bool = True) -> str:
        """Gluon may give many operators one name, and Caffe matches weights by name."""
        result = name
        while (
            not result or result in self._taken or (result in self._reserved and (invented or result != name))
        ):
            self._repeats[name] += 1
            result = f"{name}_{self._repeats[name] + 1}"
        self._taken.add(result)
        return result

    def adopt(self, steps: list[Step], name: str, results: list[Value]) -> None:
        """Add the layers of one operator. The first of them, and its result, take its name."""
        name = self.unique(name, invented=False)
        for step in steps:
            own = step is steps[0]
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

    def finish(self, heads: list[Value]) -> tuple[list[Step], list[str]]:
        """The layers, wired so that `heads` are the net's only outputs; and those blobs' names."""
        reads = Counter(bottom for step in self.steps for bottom in step.bottoms)
        outputs = [self._copy(head) if reads[head] or heads.count(head) > 1 else head for head in heads]
        unread = [
            top for step in self.steps for top in step.tops if not reads[top] and top not in heads + outputs
        ]
        if unread:
            self.steps.append(Step(LayerParameter(name=self.unique("silence"), type="Silence"), unread, []))
        shared = self._run_in_place(outputs)
        for step in self.steps:
            step.spec.bottom[:] = [shared.get(value, value).name for value in step.bottoms]
            step.spec.top[:] = [shared.get(value, value).name for value in step.tops]
        steps = sorted(self.steps, key=lambda step: step.spec.type != "Input")
        return steps, [shared.get(value, value).name for value in outputs]

    def _copy(self, head: Value) -> Value:
        """Caffe's outputs are the blobs that no layer reads."""
        copy = Value(head.shape, head.batched, self.unique(f"{head.name}_output"), internal=False)
        self.steps.append(Step(LayerParameter(name=copy.name, type="Split"), [head], [copy]))
        return copy

    def _run_in_place(self, outputs: list[Value]) -> dict[Value, Value]:
        """For each top that can overwrite its bottom, the value whose name they share."""
        reads = Counter(bottom for step in self.steps for bottom in step.bottoms)
        makers = {top: step.spec.type for step in self.steps for top in step.tops}
        shared: dict[Value, Value] = {}
        for step in self.steps:
            if step.spec.type not in _IN_PLACE or len(step.bottoms) != 1:
                continue
            (bottom,), (top,) = step.bottoms, step.tops
            first = shared.get(bottom, bottom)
            # An output keeps its name, so nothing that it overwrites may have one.
            named_output = top in outputs and not first.internal
            if reads[bottom] == 1 and makers[bottom] in _IN_PLACE[step.spec.type] and not named_output:
                shared[top] = first
                if first.internal:
                    first.name, first.internal = top.name, top.internal
        return shared
