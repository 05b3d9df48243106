"""Making a trained net compute in eight bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minicaffe import int8
from minicaffe.convert import optimize, stock
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Converted, Step, Value
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import LayerParameter
from minicaffe.quantization.probe import observe
from minicaffe.quantization.ranges import Histogram


def quantize_all(net: Net, batches: Sequence[Arrays]) -> Converted:
    """A TEST net with every Convolution and InnerProduct in int8. A batch has an array for each input."""
    rewriting, names = optimize.opened(net)
    optimize.fold(rewriting)
    kinds = (*int8.CONVOLUTIONS, "InnerProduct")
    products = [x for x in rewriting.steps if x.spec.type in kinds and not stock.is_variant(x.spec)]
    read = {bottom for step in products for bottom in step.bottoms}
    bounds = dict.fromkeys(read, (0.0, 0.0))
    for seen in observe(rewriting.steps, read, batches, net.graph.fork):
        bounds = {
            x: (min(a, float(seen[x].min())), max(b, float(seen[x].max()))) for x, (a, b) in bounds.items()
        }
    histograms = {x: Histogram(*bounds[x]) for x in read}
    for seen in observe(rewriting.steps, read, batches, net.graph.fork):
        for x in read:
            histograms[x].add(seen[x])
    steps, rounded = [], dict[Value, Value]()
    for step in rewriting.steps:
        step.bottoms = [rounded.get(x, x) for x in step.bottoms]
        steps.append(step)
        if step in products:
            is_dense = step.spec.type == "InnerProduct"
            (step.spec.inner_product_param if is_dense else step.spec.convolution_param).int8_weights = True
            axis = int(step.spec.inner_product_param.transpose)
            step.arrays[0] = int8.round_weights(np, step.arrays[0], axis)
        for x in (x for x in step.tops if x in read):
            spec = LayerParameter(name=f"{x.name}_int8_{len(steps)}", type="Quantize", bottom=[""], top=[""])
            spec.quantize_param.scale, spec.quantize_param.zero_point = histograms[x].best_grid()
            rounded[x] = Value(x.shape, x.batched, x.name, False)
            steps.append(Step(spec, [x], [rounded[x]]))
    rewriting.steps = steps
    return rewriting.finish(names)
