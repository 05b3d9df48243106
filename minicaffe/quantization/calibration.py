"""From samples: a grid for each blob that may be rounded, and each product's weights and bias in int8."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from minicaffe import int8
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Step, Value
from minicaffe.errors import CaffeError, quoted
from minicaffe.proto.caffe_pb2 import LayerParameter
from minicaffe.quantization.equalizing import Bounds, equalize
from minicaffe.quantization.probe import observe
from minicaffe.quantization.ranges import Grid, Histogram
from minicaffe.quantization.rounding import Patches, is_short
from minicaffe.quantization.wiring import Wiring, is_dense, is_max_pool, is_rectifier, output_axis

_FLAT_BELOW = {"HardSwish": -3.0, "HardSigmoid": -3.0}  # these activations cannot tell lower values apart


class Calibration:
    """It equalizes the weights of `products` where they stand."""

    def __init__(
        self, wiring: Wiring, products: list[Step], batches: Sequence[Arrays], fork: str | None
    ) -> None:
        self.wiring, self.products, self._batches, self._fork = wiring, products, batches, fork
        # For each convolution, the last step that an integer operator of ONNX takes in with it.
        self.lasts = {step: self._last_fused(step) for step in products if not is_dense(step)}
        values = [*(step.bottoms[0] for step in products), *(step.tops[0] for step in self.lasts.values())]
        bounds = self._bounds(list(dict.fromkeys(values)))
        equalize(wiring, products, bounds)
        histograms = {value: self._histogram(value, *each) for value, each in bounds.items()}
        patches = {step: Patches(step, len(batches)) for step in self.lasts if is_short(step)}
        for seen in observe(wiring.steps, histograms, batches, fork):
            for value, histogram in histograms.items():
                histogram.add(seen[value])
            for step, each in patches.items():
                each.add(seen[step.bottoms[0]])
        self.grids = {value: histogram.best_grid() for value, histogram in histograms.items()}
        self._share_grids()
        self._arrays: dict[Step, list[np.ndarray]] = {}
        for step in products:
            weights = patches[step].round(step.arrays[0]) if step in patches else step.arrays[0]
            self._arrays[step] = [int8.round_weights(np, weights, output_axis(step))]
        self._correct_biases()

    def rounding(self, value: Value, grid: Grid | None = None) -> Step:
        """A Quantize layer on `value`."""
        spec = LayerParameter(type="Quantize", quantize_param=(grid or self.grids[value])._asdict())
        return Step(spec, [value], [Value(value.shape, value.batched, value.name, internal=False)])

    def in_int8(self, product: Step, bottom: Value, top: Value) -> Step:
        spec, arrays = copy.deepcopy(product.spec), self._arrays[product]
        settings = spec.inner_product_param if is_dense(product) else spec.convolution_param
        settings.int8_weights = True
        if arrays[1:]:
            settings.ClearField("bias_term")
        else:
            settings.bias_term = False
            del spec.param[1:]
        return Step(spec, [bottom], [top], arrays)

    def _last_fused(self, convolution: Step) -> Step:
        reader = self.wiring.sole_reader(convolution.tops[0])
        return reader if reader and is_rectifier(reader) else convolution

    def _bounds(self, values: list[Value]) -> Bounds:
        bounds: Bounds = {}
        # Beside a convolution, axis 1 is as long for every sample.
        images = {value for step, last in self.lasts.items() for value in (*step.bottoms, *last.tops)}
        for seen in observe(self.wiring.steps, values, self._batches, self._fork):
            for value, x in seen.items():
                axes = (0, *range(2, x.ndim)) if value in images else None
                low, high = x.min(axes, initial=0), x.max(axes, initial=0)
                if not np.isfinite([low, high]).all():
                    message = f"on the samples, the blob {quoted(value.name)} holds NaN or infinity"
                    raise CaffeError(message, help="check the data, its preprocessing and the weights")
                before = bounds.get(value, (low, high))
                bounds[value] = np.minimum(before[0], low), np.maximum(before[1], high)
        return bounds

    def _histogram(self, value: Value, low: np.ndarray, high: np.ndarray) -> Histogram:
        reader = self.wiring.sole_reader(value)
        floor = _FLAT_BELOW.get(reader.spec.type if reader else "", -np.inf)
        return Histogram(max(float(low.min()), floor), float(high.max()), len(self._batches))

    def _share_grids(self) -> None:
        """Bytes pass through Concat and max pooling as they are, if both sides have one grid."""
        read, grids = {step.bottoms[0] for step in self.products}, self.grids
        for step in reversed(self.wiring.steps):
            if step.spec.type == "Concat" and step.tops[0] in read:
                whole = grids[step.tops[0]]
                grids |= {x: whole for x in read.intersection(step.bottoms) if whole.serves_for(grids[x])}
        for step in self.wiring.steps:
            if is_max_pool(step) and step.bottoms[0] in read - self.wiring.inputs:
                grids[step.tops[0]] = grids[step.bottoms[0]]  # the maxima lie on it already
                read.add(step.tops[0])

    def _correct_biases(self) -> None:
        """Rounding shifts each channel's mean. Beside each product runs its twin in int8, to find how far."""
        steps, twins = list(self.wiring.steps), {}
        for step in self.products:
            rounding, top = self.rounding(step.bottoms[0]), step.tops[0]
            twins[step] = Value(top.shape, top.batched, top.name)
            steps += [rounding, self.in_int8(step, rounding.tops[0], twins[step])]
        sums, counts = dict.fromkeys(twins, np.zeros(1)), dict.fromkeys(twins, 0)
        wanted = [*(step.tops[0] for step in twins), *twins.values()]
        for seen in observe(steps, wanted, self._batches, self._fork):
            for step, twin in twins.items():
                gaps = seen[step.tops[0]] - seen[twin]  # the twin has no bias yet, so they include it
                gaps = gaps if is_dense(step) else np.moveaxis(gaps, 1, -1)
                sums[step] = sums[step] + gaps.sum(tuple(range(gaps.ndim - 1)), dtype=float)
                counts[step] += gaps.size // gaps.shape[-1]
        for step, arrays in self._arrays.items():
            # A whole number of the integer sum's units, so that a runtime that adds it there agrees.
            units = int8.split_weights(np, arrays[0], output_axis(step))[1].ravel().astype(float)
            units *= self.grids[step.bottoms[0]].scale
            arrays.append((np.rint(sums[step] / max(counts[step], 1) / units) * units).astype(np.float32))
