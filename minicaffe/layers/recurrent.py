"""Layers that run along a sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape, product_plus
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.activations import sigmoid
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import FillerParameter

Arrays = Sequence[Array]


def _tanh(xp: Any, x: Array) -> Array:
    return xp.tanh(x)


def _thirds(gates: Array) -> Arrays:
    size = gates.shape[-1] // 3
    return gates[..., :size], gates[..., size : 2 * size], gates[..., 2 * size :]


def lstm_cell(ops: Ops, z: Array, c: Array, cont: Array) -> tuple[Array, Array, Arrays]:
    """The next h and c, and what `lstm_slopes` needs."""
    size = c.shape[-1]
    gates, g, kept = (
        ops.elementwise(sigmoid, z[..., : 3 * size]),
        ops.elementwise(_tanh, z[..., 3 * size :]),
        cont * c,
    )
    i, f, o = _thirds(gates)
    c = ops.elementwise(product_plus, f, kept, i * g)
    squashed = ops.elementwise(_tanh, c)
    return o * squashed, c, (gates, g, kept, squashed)


def lstm_slopes(ops: Ops, saved: Arrays, cont: Array) -> Arrays:
    """How h moves with c, how c (for o: h) moves with z, and how c moves with the previous c."""
    gates, g, kept, squashed = saved
    (i, f, o), (di, df, do) = _thirds(gates), _thirds(gates * (1 - gates))
    with_z = ops.concatenate([di * g, df * kept, do * squashed, i * (1 - g * g)], -1)
    return o * (1 - squashed * squashed), with_z, f * cont


def lstm_cell_grad(ops: Ops, slopes: Arrays, dh: Array, dc: Array) -> tuple[Array, Array]:
    """The diffs of z and of the previous c."""
    with_c, with_z, with_previous = slopes
    dc = ops.elementwise(product_plus, dh, with_c, dc)
    return ops.concatenate([dc, dc, dh, dc], -1) * with_z, dc * with_previous


def _steps_as_rows(run: Run, x: Array) -> Array:
    return run.ops.reshape(x, (x.shape[0] * x.shape[1], math.prod(x.shape[2:])))


class Recurrent(Layer):
    """What LSTM and RNN share: z = Wx x + b + Ws static + Wh (cont h), and a state whose first part is h."""

    gates: ClassVar[int]  # z has this many values for each output
    states: ClassVar[int]
    fixed_bottoms = (1,)
    family = Family.DENSE
    takes_sequences = True

    def cell(self, ops: Ops, z: Array, state: Arrays, cont: Array) -> tuple[Arrays, Arrays]:
        """The next state, and what `slopes` needs."""
        raise NotImplementedError

    def slopes(self, ops: Ops, saved: Arrays, cont: Array) -> Arrays:
        """The cell's derivatives, for all the steps at once."""
        raise NotImplementedError

    def cell_grad(self, ops: Ops, slopes: Arrays, *diffs: Array) -> Arrays:
        """The diffs of z and of the previous state without h, given those of the next state."""
        raise NotImplementedError

    def read_out(self, run: Run, h: Array, *blobs: Array) -> tuple[Array, Any]:
        """The top, given every step's h as rows and the blobs after Wh."""
        return h, None

    def read_out_grad(self, run: Run, saved: Any, dy: Array) -> Arrays:
        return [dy]

    def setup(self) -> None:
        self.size = positive(self, "recurrent_param.num_output")
        self.exposed = self.states * self.spec.recurrent_param.expose_hidden
        self.statics = len(self.spec.bottom) - 2 - self.exposed
        if self.statics not in (0, 1) or len(self.spec.top) != 1 + self.exposed:
            how = "with" if self.exposed else "without"
            counts = f"{2 + self.exposed} or {3 + self.exposed} bottoms and {1 + self.exposed} top"
            message = f"{how} expose_hidden, the layer takes {counts}{'s' * bool(self.exposed)}"
            raise self.error("recurrent_param.expose_hidden", message)

    def shapes(self, x: Shape, cont: Shape, *others: Shape) -> list[Shape]:
        need_axes(self, 0, x, 2)
        if not x[0]:
            raise wrong_shape(self, 0, x, "have at least one step")
        if cont != x[:2]:
            raise wrong_shape(self, 1, cont, f"have one flag for each step and stream: {shape_text(x[:2])}")
        if self.statics and others[0][:1] != x[1:2]:
            raise wrong_shape(self, 2, others[0], f"have one item for each of the {x[1]} streams")
        state = (1, x[1], self.size)
        for index, shape in enumerate(others[self.statics :], 2 + self.statics):
            if shape != state:
                raise wrong_shape(self, index, shape, f"be a state of {shape_text(state)}")
        return [(*x[:2], self.size)] + [state] * self.exposed

    def params(self, x: Shape, cont: Shape, *others: Shape) -> list[Param]:
        settings, rows = self.spec.recurrent_param, self.gates * self.size
        widths = [math.prod(x[2:]), *(math.prod(shape[1:]) for shape in others[: self.statics]), self.size]
        first, *rest = (Param((rows, width), settings.weight_filler) for width in widths)
        return [first, Param((rows,), settings.bias_filler), *rest]

    def first_state(self, run: Run, exposed: Arrays, streams: int) -> list[Array]:
        if exposed:
            return [part[0] for part in exposed]
        if run.state is not None and run.state[0].shape[0] == streams:
            return list(run.state)
        return [run.ops.zeros((streams, self.size))] * self.states

    def forward(self, run: Run, x: Array, cont: Array, *others: Array) -> tuple[list[Array], Any]:
        ops, (steps, streams) = run.ops, cont.shape
        blobs_start = self.statics + self.exposed
        wx, bias, *later = others[blobs_start:]
        wh, flags, rows = later[self.statics], cont[..., None], _steps_as_rows(run, x)
        drive = ops.matmul(rows, wx.T, bias).reshape(steps, streams, wx.shape[0])
        feeds = [(x.shape, rows, wx)]
        if self.statics:
            static, ws = ops.reshape(others[0], (streams, later[0].shape[1])), later[0]
            drive = drive + ops.matmul(static, ws.T)
            feeds.append((others[0].shape, static, ws))

        def step(state: Arrays, drive: Array, flag: Array) -> tuple[list[Array], Arrays]:
            carried = flag * state[0]
            state, kept = self.cell(ops, ops.matmul(carried, wh.T) + drive, state, flag)
            return list(state), [state[0], carried, *kept]

        first = self.first_state(run, others[self.statics : blobs_start], streams)
        last, (h, carried, *kept) = ops.scan(step, first, [drive, flags])
        if not self.exposed:
            run.state = last
        y, read = self.read_out(run, _steps_as_rows(run, h), *later[self.statics + 1 :])
        tops = [y.reshape(h.shape), *(part[None] for part in last[: self.exposed])]
        return tops, (feeds, wh, flags, carried, kept, read)

    def backward(self, run: Run, saved: Any, dy: Array, *_: Array) -> list[Array]:
        ops, (feeds, wh, flags, carried, kept, read) = run.ops, saved
        dh, *read_diffs = self.read_out_grad(run, read, _steps_as_rows(run, dy))

        def step(diffs: Arrays, dh: Array, flag: Array, *slopes: Array) -> tuple[list[Array], Arrays]:
            dz, *rest = self.cell_grad(ops, slopes, diffs[0] + dh, *diffs[1:])
            return [flag * ops.matmul(dz, wh), *rest], [dz]

        zeros, slopes = [ops.zeros(dy.shape[1:])] * self.states, self.slopes(ops, kept, flags)
        [dz] = ops.scan(step, zeros, [dh.reshape(dy.shape), flags, *slopes], reverse=True)[1]
        rows = _steps_as_rows(run, dz)
        bottom_diffs, weight_diffs = [], []
        for index, (shape, fed, weights) in zip((0, 2), feeds):
            diff = dz.sum(axis=0) if index else rows
            bottom_diffs.append(ops.matmul(diff, weights).reshape(shape) if run.needs[index] else None)
            weight_diffs.append(ops.weight_grad(diff.T, fed))
        bottom_diffs.insert(1, None)  # cont
        weight_diffs.insert(1, run.ops.channel_sum(rows))  # b
        dwh = ops.weight_grad(rows.T, _steps_as_rows(run, carried))
        return [*bottom_diffs, *[None] * self.exposed, *weight_diffs, dwh, *read_diffs]

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        if bottom != 1:
            return None
        flags = random.random(shape) < 0.8
        flags[0] = 0  # an exported model does not remember its last call
        return flags

    @property
    def weight_filler(self) -> FillerParameter:
        return self.spec.recurrent_param.weight_filler

    def multiply_adds(self, x: Shape, *others: Shape) -> int:
        sizes = [math.prod(param.shape) for param in self.params(x, *others) if len(param.shape) == 2]
        once = sizes[1] if self.statics else 0
        return x[1] * (x[0] * (sum(sizes) - once) + once)

    def to_onnx(self, b: Builder, x: Value, cont: Value, *others: Any) -> list[Value]:
        """A loop, since ONNX's own LSTM cannot restart a stream where `cont` is 0."""
        count = len(self.spec.bottom) - 2
        if not self.exposed:
            message = (
                "In ONNX the state of layer %s starts at zero in every call; expose_hidden makes it an input."
            )
            logger.warning(message, quoted(self.spec.name))
        return self.onnx_loop(b, x, cont, others[:count], others[count:])

    def onnx_loop(
        self, b: Builder, x: Value, cont: Value, others: Sequence[Value], blobs: Arrays
    ) -> list[Value]:
        wx, bias, *later = map(np.transpose, blobs)
        drive = x.reshape(0, 0, len(wx)) @ wx + bias
        if self.statics:
            drive = drive + others[0].op("Flatten") @ later.pop(0)
        wh, *read_out = later

        def step(*inputs: Value) -> list[Value]:
            h, *cell, drive, flag = inputs
            z = (flag * h) @ wh + drive
            if not cell:
                return [z.op("Tanh")] * 2
            *gates, g = z.split(-1, 4)
            i, f, o = (gate.op("Sigmoid") for gate in gates)
            c = f * flag * cell[0] + i * g.op("Tanh")
            h = o * c.op("Tanh")
            return [h, c, h]

        given = [state.take(0) for state in others[self.statics :]]
        first = given or [b.full(0.0, x.shape(1, 2), self.size)] * self.states
        body = b.body(step, self.states + 2)
        *last, h = b.ops(
            "Scan", self.states + 1, *first, drive, cont.unsqueeze(2), body=body, num_scan_inputs=2
        )
        y = (h @ read_out[0] + read_out[1]).op("Tanh") if read_out else h
        return [y, *(state.unsqueeze(0) for state in last[: self.exposed])]


@register("LSTM")
class LSTM(Recurrent):
    """(i, f, o, g) = Wx x + b + Ws static + Wh (cont h); c = cont sigmoid(f) c + sigmoid(i) tanh(g);
    h = sigmoid(o) tanh(c).

    The bottoms are x (T x N x ...), cont (T x N, 0 where a sequence starts) and, if given, static (N x ...).
    The top is h at each step, and the blobs are Wx, b, Ws and Wh. The state carries into the next pass,
    unless `expose_hidden` makes h and c (1 x N x `num_output`) the last bottoms and tops.
    As in Caffe, no gradient goes through those.
    """

    bottom_count = (2, 5)
    top_count = (1, 3)
    gates, states = 4, 2

    def cell(self, ops: Ops, z: Array, state: Arrays, cont: Array) -> tuple[Arrays, Arrays]:
        h, c, saved = lstm_cell(ops, z, state[1], cont)
        return [h, c], saved

    def slopes(self, ops: Ops, saved: Arrays, cont: Array) -> Arrays:
        return lstm_slopes(ops, saved, cont)

    def cell_grad(self, ops: Ops, slopes: Arrays, *diffs: Array) -> Arrays:
        return lstm_cell_grad(ops, slopes, *diffs)


@register("RNN")
class RNN(Recurrent):
    """h = tanh(Wx x + b + Ws static + Wh (cont h)); y = tanh(Wo h + bo).

    The bottoms and the state are as in LSTM, without c. The top is y at each step, and the blobs are
    Wx, b, Ws, Wh, Wo and bo.
    """

    bottom_count = (2, 4)
    top_count = (1, 2)
    gates, states = 1, 1

    def params(self, *bottoms: Shape) -> list[Param]:
        *shared, hidden = super().params(*bottoms)
        return [*shared, hidden, hidden, shared[1]]  # Wo is made like Wh, and bo like b

    def cell(self, ops: Ops, z: Array, state: Arrays, cont: Array) -> tuple[Arrays, Arrays]:
        h = ops.elementwise(_tanh, z)
        return [h], [h]

    def slopes(self, ops: Ops, saved: Arrays, cont: Array) -> Arrays:
        return [1 - saved[0] * saved[0]]

    def cell_grad(self, ops: Ops, slopes: Arrays, *diffs: Array) -> Arrays:
        return [diffs[0] * slopes[0]]

    def read_out(self, run: Run, h: Array, *blobs: Array) -> tuple[Array, Arrays]:
        weights, bias = blobs
        y = run.ops.elementwise(_tanh, run.ops.matmul(h, weights.T, bias))
        return y, (h, weights, y)

    def read_out_grad(self, run: Run, saved: Arrays, dy: Array) -> Arrays:
        h, weights, y = saved
        dz = dy * (1 - y * y)
        return [run.ops.matmul(dz, weights), run.ops.weight_grad(dz.T, h), dz.sum(axis=0)]


@register("LSTMUnit")
class LSTMUnit(Layer):
    """One step of LSTM, given its gates: c = cont sigmoid(f) c + sigmoid(i) tanh(g); h = sigmoid(o) tanh(c).

    The bottoms are c (1 x N x H), the gates (i, f, o, g) (1 x N x 4H) and cont (1 x N). The tops are c and h.
    """

    bottom_count = (3, 3)
    top_count = (2, 2)
    fixed_bottoms = (2,)

    def shapes(self, c: Shape, z: Shape, cont: Shape) -> list[Shape]:
        if len(c) != 3 or c[0] != 1:
            raise wrong_shape(self, 0, c, "be 1 x N x H")
        for index, shape, wanted in (1, z, (1, c[1], 4 * c[2])), (2, cont, c[:2]):
            if shape != wanted:
                raise wrong_shape(self, index, shape, f"be {shape_text(wanted)}")
        return [c, c]

    def forward(self, run: Run, c: Array, z: Array, cont: Array) -> tuple[list[Array], tuple[Arrays, Array]]:
        h, c, saved = lstm_cell(run.ops, z, c, cont[..., None])
        return [c, h], (saved, cont[..., None])

    def backward(self, run: Run, saved: tuple[Arrays, Array], dc: Array, dh: Array) -> list[Array]:
        dz, dc = lstm_cell_grad(run.ops, lstm_slopes(run.ops, *saved), dh, dc)
        return [dc, dz]
