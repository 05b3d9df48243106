"""Convolution, and the layers that share `convolution_param`."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from minicaffe import int8
from minicaffe.backends.ops import Array, Shape, Window
from minicaffe.errors import shape_text
from minicaffe.layers.base import MANY, Family, Layer, Param, Run
from minicaffe.layers.checks import positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value, unsupported
from minicaffe.layers.geometry import Footprint, per_axis
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter, LayerParameter


class Sliding(Layer):
    """Axes before `axis` are the batch, `axis` holds the channels, and the rest are spatial."""

    family = Family.CONVOLUTION
    param_name = "convolution_param"

    def setup(self) -> None:
        self.settings: Any = getattr(self.spec, self.param_name)
        self.channel_axis: int = getattr(self.settings, "axis", 1)
        self._windows: dict[int, Window] = {}

    def _per_axis(self, name: str, short: str | None, rank: int, least: int) -> Shape:
        settings, field = self.settings, f"{self.param_name}.{name}"
        values = per_axis(settings, name)
        if short and (settings.HasField(f"{short}_h") or settings.HasField(f"{short}_w")):
            if getattr(settings, name):
                raise self.error(field, f"give either {name}, or {short}_h and {short}_w, but not both")
            field, name = f"{self.param_name}.{short}_h", f"each of {short}_h and {short}_w"
            if rank != 2:
                raise self.error(field, f"{name} needs 2 spatial axes, but the bottom has {rank}")
        if not values and rank and name == "kernel_size":
            raise self.error(
                self.param_name, "the kernel has no size", f"set kernel_size in {self.param_name}"
            )
        if len(values) not in (0, 1, rank):
            message = f"{name} has {len(values)} values, but the bottom has {rank} spatial axes"
            raise self.error(field, message, "give one value, or one for each spatial axis")
        if min(values, default=least) < least:
            raise self.error(field, f"{name} must be at least {least}, got {min(values)}")
        return values if len(values) == rank else (values or (least,)) * rank

    def window(self, rank: int) -> Window:
        if rank not in self._windows:
            fields = (
                ("kernel_size", "kernel", 1),
                ("stride", "stride", 1),
                ("pad", "pad", 0),
                ("dilation", None, 1),
            )
            self._windows[rank] = Window(
                *(self._per_axis(name, short, rank, least) for name, short, least in fields)
            )
        return self._windows[rank]

    def parts(self, x: Shape) -> tuple[Shape, int, Shape]:
        """The batch axes, the channel count and the spatial axes."""
        if not 0 <= (axis := self.channel_axis) < len(x):
            axis = self.axis(axis, x, f"{self.param_name}.axis")
        return x[:axis], x[axis], x[axis + 1 :]

    def output_size(self, size: Shape) -> Shape:
        return self.window(len(size)).positions(size)

    def top_shape(self, x: Shape, channels: int) -> Shape:
        batch, _, size = self.parts(x)
        result = self.output_size(size)
        if size and min(*size, *result) < 1:
            window = self.window(len(size))
            message = (
                f"a {shape_text(window.extent)} kernel with pad {shape_text(window.pad)} "
                f"leaves nothing of a {shape_text(size)} image"
            )
            raise self.error(self.param_name, message, "use a larger input, or change the kernel or pad")
        return *batch, channels, *result

    def images(self, run: Run, x: Array, batch_axes: int) -> Array:
        """`x` with one batch axis and at least one spatial axis, as the primitives take it."""
        shape = (math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:])
        return run.ops.reshape(x, shape if len(shape) > 2 else (*shape, 1))

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return Footprint.read(getattr(spec, cls.param_name))

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        group = getattr(spec, cls.param_name).group
        return cls.footprint(spec).words() + [f"group {group}"] * (group > 1)


POINT = Window((1,), (1,), (0,), (1,))  # stands in for a window over no axes


@register("Convolution")
class Convolution(Sliding):
    """Cross-correlation with zero padding, plus a bias, over any number of spatial axes.

    The weights are `num_output` x C / `group` x kernel. Each bottom goes through them to its own top.
    With `int8_weights` they are rounded first; after a Quantize layer, the products are then of integers.
    """

    bottom_count = top_count = (1, MANY)
    output_axis = 0  # of the weights
    allows_bfloat16 = True

    def setup(self) -> None:
        super().setup()
        self.count = len(self.spec.bottom)
        if len(self.spec.top) != self.count:
            raise self.error("top", f"there must be a top for each of the {self.count} bottoms")
        self.rounds_weights: bool = getattr(self.settings, "int8_weights", False)
        if self.rounds_weights and self.spec.type not in int8.CONVOLUTIONS:
            message = f"a layer of type {self.spec.type} cannot have int8_weights"
            raise self.error(f"{self.param_name}.int8_weights", message)

    def outputs_and_groups(self, channels: int) -> tuple[int, int]:
        outputs, groups = (
            positive(self, f"{self.param_name}.num_output"),
            positive(self, f"{self.param_name}.group"),
        )
        if channels % groups or outputs % groups or not channels:
            message = (
                f"group ({groups}) must divide the input's channels ({channels}) and num_output ({outputs})"
            )
            raise self.error(f"{self.param_name}.group", message)
        return outputs, groups

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        for index, shape in enumerate(bottoms):
            if shape != bottoms[0]:
                raise wrong_shape(self, index, shape, f"be {shape_text(bottoms[0])}, like the first")
        if (channels := self.parts(bottoms[0])[1]) not in self._outputs:  # scripts reshape for every image
            self._outputs[channels] = self.outputs_and_groups(channels)[0]
        return [self.top_shape(bottoms[0], self._outputs[channels])] * self.count

    def params(self, x: Shape, *others: Shape) -> list[Param]:
        _, channels, size = self.parts(x)
        if (key := (channels, len(size))) not in self._params:
            self._params[key] = self._params_for(*key)
        return self._params[key]

    @functools.cached_property
    def _outputs(self) -> dict[int, int]:
        return {}

    @functools.cached_property
    def _params(self) -> dict[tuple[int, int], list[Param]]:
        return {}

    def _params_for(self, channels: int, rank: int) -> list[Param]:
        outputs, groups = self.outputs_and_groups(channels)
        lead = (channels, outputs // groups) if self.output_axis else (outputs, channels // groups)
        weights = Param((*lead, *self.window(rank).kernel), self.settings.weight_filler)
        return [weights, Param((outputs,), self.settings.bias_filler)][: 1 + self.settings.bias_term]

    def apply(self, run: Run, x: Array, w: Array, window: Window, bias: Array | None) -> Array:
        return run.ops.convolve(x, w, window, x.shape[1] // w.shape[1], bias)

    def input_grad(self, run: Run, x: Array, w: Array, window: Window, dy: Array) -> Array:
        return run.ops.convolve_input_grad(dy, w, x.shape[2:], window, x.shape[1] // w.shape[1])

    def weight_grad(self, run: Run, x: Array, w: Array, window: Window, dy: Array) -> Array:
        return run.ops.convolve_weight_grad(x, dy, window, x.shape[1] // w.shape[1])

    def forward(self, run: Run, *inputs: Array) -> tuple[list[Array], Any]:
        w, bias, shape = inputs[self.count], (*inputs, None)[self.count + 1], inputs[0].shape
        w, rank = run.ops.round_weights(w, 0) if self.rounds_weights else w, w.ndim - 2
        window, batch = self.window(rank) if rank else POINT, shape[: -rank - 1]
        xs, taps = (
            [self.images(run, x, len(batch)) for x in inputs[: self.count]],
            w if rank else w[..., None],
        )
        ys = [self.apply(run, x, taps, window, bias) for x in xs]
        return [run.ops.reshape(y, (*batch, *y.shape[1 : rank + 2])) for y in ys], (
            xs,
            taps,
            window,
            shape,
            w.shape,
        )

    def backward(self, run: Run, saved: Any, *dys: Array) -> list[Array | None]:
        ops, (xs, w, window, shape, w_shape) = run.ops, saved
        pairs = [(x, self.images(run, dy, len(shape) - len(w_shape) + 1)) for x, dy in zip(xs, dys)]
        dw = db = None
        if run.needs[self.count]:
            dw = functools.reduce(ops.add, (self.weight_grad(run, x, w, window, dy) for x, dy in pairs))
            dw = dw.reshape(w_shape)
        if any(run.needs[self.count + 1 :]):
            db = functools.reduce(ops.add, (ops.channel_sum(dy) for _, dy in pairs))
        dxs = [
            ops.reshape(self.input_grad(run, x, w, window, dy), shape) if needed else None
            for (x, dy), needed in zip(pairs, run.needs)
        ]
        return [*dxs, dw, db]

    @property
    def weight_filler(self) -> FillerParameter:
        filler: FillerParameter = self.settings.weight_filler
        return filler

    def multiply_adds(self, *bottoms: Shape) -> int:
        batch, _, size = self.parts(bottoms[0])
        positions = size if self.output_axis else self.output_size(size)
        return self.count * math.prod((*batch, *positions, *self.params(*bottoms)[0].shape))

    def to_onnx(self, b: Builder, *inputs: Value | np.ndarray) -> list[Value]:
        if self.channel_axis % b.rank != 1 or b.rank < 3:
            raise unsupported("a convolution of anything but N x C x spatial axes", self.param_name, "axis")
        kernel, stride, pad, dilation = self.window(b.rank - 2)
        window = {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, "dilations": dilation}
        _, groups = self.outputs_and_groups(b.bottom_shapes[0][1])
        xs, arrays = list(map(b.value, inputs[: self.count])), inputs[self.count :]
        if self.rounds_weights:
            return [x.op("Conv", *b.int8_params(x, 0, *arrays), group=groups, **window) for x in xs]
        op_type, params = "ConvTranspose" if self.output_axis else "Conv", list(map(b.value, arrays))
        return [x.op(op_type, *params, group=groups, **window) for x in xs]


@register("Deconvolution")
class Deconvolution(Convolution):
    """The gradient of Convolution for its input, plus a bias. It reads `convolution_param`.

    An axis of size n becomes `stride` (n - 1) + kernel - 2 `pad`. The weights are C x `num_output` / `group`
    x kernel.
    """

    output_axis = 1

    def output_size(self, size: Shape) -> Shape:
        window = self.window(len(size))
        return tuple(
            s * (n - 1) + e - 2 * p for n, s, e, p in zip(size, window.stride, window.extent, window.pad)
        )

    def apply(self, run: Run, x: Array, w: Array, window: Window, bias: Array | None) -> Array:
        size = (1,) if window is POINT else self.output_size(x.shape[2:])
        return run.ops.convolve_input_grad(x, w, size, window, self.settings.group, bias)

    def input_grad(self, run: Run, x: Array, w: Array, window: Window, dy: Array) -> Array:
        return run.ops.convolve(dy, w, window, self.settings.group)

    def weight_grad(self, run: Run, x: Array, w: Array, window: Window, dy: Array) -> Array:
        return run.ops.convolve_weight_grad(dy, x, window, self.settings.group)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return super().footprint(spec)._replace(transposed=True)


@register("Im2col")
class Im2col(Sliding):
    """Each position's patch as channels, ordered by input channel and then by place in the kernel.

    It reads `convolution_param`.
    """

    def shapes(self, x: Shape) -> Shape:
        _, channels, size = self.parts(x)
        return self.top_shape(x, channels * math.prod(self.window(len(size)).kernel))

    def _taps(self, shape: Shape) -> tuple[Shape, tuple[slice, ...], list[tuple[slice, ...]]]:
        """The shape of a padded bottom, where the bottom lies in it, and what each tap of the kernel sees."""
        batch, channels, size = self.parts(shape)
        window, lead = self.window(len(size)), (slice(None),) * (len(batch) + 1)
        axes = list(
            zip(size, window.positions(size), window.stride, window.pad, window.dilation, window.kernel)
        )
        padded = [max(n + p, (m - 1) * s + (k - 1) * d + 1) for n, m, s, p, d, k in axes]
        seen = ([slice(t * d, t * d + (m - 1) * s + 1, s) for t in range(k)] for _, m, s, _, d, k in axes)
        inside = (*lead, *(slice(p, p + n) for n, p in zip(size, window.pad)))
        return (*batch, channels, *padded), inside, [(*lead, *tap) for tap in itertools.product(*seen)]

    def forward(self, run: Run, x: Array) -> tuple[Array, Shape]:
        (padded, inside, taps), axis = self._taps(x.shape), len(self.parts(x.shape)[0]) + 1
        image = x if padded == x.shape else run.ops.pad_into(x, padded, inside)
        patches = run.ops.concatenate([run.xp.expand_dims(image[tap], axis) for tap in taps], axis)
        return run.ops.reshape(patches, self.shapes(x.shape)), x.shape

    def backward(self, run: Run, shape: Shape, dy: Array) -> Array:
        (padded, inside, taps), axis = self._taps(shape), len(self.parts(shape)[0]) + 1
        patches = run.ops.reshape(dy, (*shape[:axis], len(taps), *dy.shape[axis:]))
        parts = (
            run.ops.pad_into(part, padded, tap) for part, tap in zip(run.xp.moveaxis(patches, axis, 0), taps)
        )
        return functools.reduce(run.ops.add, parts)[inside]
