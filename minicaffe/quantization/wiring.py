"""Questions about the steps of a net that is to be quantized."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from minicaffe import int8
from minicaffe.convert import stock
from minicaffe.convert.draft import Step, Value
from minicaffe.proto.caffe_pb2 import PoolingParameter

_FINISHING = ("Softmax", "Sigmoid", "Flatten", "Reshape", "Permute")


class Wiring:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[Value]) -> None:
        self.steps, self.outputs = steps, outputs
        self.readers: dict[Value, list[Step]] = defaultdict(list)
        for step in steps:
            for bottom in step.bottoms:
                self.readers[bottom].append(step)
        self.inputs = {top for step in steps if step.spec.type == "Input" for top in step.tops}
        self.products = [step for step in steps if _has_int8_form(step)]
        self.ends = self._ends()

    def sole_reader(self, value: Value) -> Step | None:
        """The one step that reads it, if that has one top and the net does not give it out."""
        readers = self.readers[value]
        is_private = len(readers) == 1 and value not in self.outputs
        return readers[0] if is_private and len(readers[0].tops) == 1 else None

    def _ends(self) -> list[Value]:
        """The values by which the net is judged: its outputs, as far as they move smoothly.

        Of a layer that picks winners, that is what it picks from. Of probabilities it is the scores, since a
        confident net hides its errors until they change an answer.
        """
        picked: set[Value] = set()
        moved: set[Value] = set()
        ends: list[Value] = []
        for step in self.steps:
            if step in self.products or (step.spec.type != "PriorBox" and not moved.isdisjoint(step.bottoms)):
                moved.update(step.tops)
            if _picks(step) or not picked.isdisjoint(step.bottoms):
                ends += step.bottoms
                picked.update(step.tops)
        scores = []
        for value in (value for value in (*self.outputs, *ends) if value not in picked):
            while maker := value.made_by(*_FINISHING):
                value = maker.bottoms[0]
            if value in moved:
                scores.append(value)
        return list(dict.fromkeys(scores))


def _has_int8_form(step: Step) -> bool:
    spec = step.spec
    if len(step.bottoms) != 1 or stock.is_variant(spec):
        return False
    if spec.type in int8.CONVOLUTIONS:
        rank = len(step.bottoms[0].shape)
        return rank > 2 and spec.convolution_param.axis % rank == 1
    return spec.type == "InnerProduct" and not spec.inner_product_param.normalize


def _picks(step: Step) -> bool:
    if step.spec.type == "Python":  # nothing is known of it
        return bool(step.spec.python_param.layer == "ProposalLayer")
    layer = stock.layer_of(step)
    return bool(layer.sized_by_values or layer.is_discontinuous or layer.is_random)


def is_dense(step: Step) -> bool:
    return step.spec.type == "InnerProduct"


def output_axis(step: Step) -> int:
    """Of a product's weights."""
    return int(is_dense(step) and step.spec.inner_product_param.transpose)


def is_depthwise(step: Step) -> bool:
    """Whether each of a product's outputs reads one channel."""
    return not is_dense(step) and step.arrays[0].shape[1] == 1


def is_rectifier(step: Step) -> bool:
    """A ReLU or a ReLU6 that does not leak."""
    return step.spec.type in ("ReLU", "ReLU6") and not stock.layer_of(step).slope


def is_max_pool(step: Step) -> bool:
    return step.spec.type == "Pooling" and step.spec.pooling_param.pool == PoolingParameter.MAX


def multiply_adds(step: Step) -> int:
    if step.spec.type == "Python":
        return 0
    return int(stock.layer_of(step).multiply_adds(*(bottom.shape for bottom in step.bottoms)))
