"""The layers of the text-reading forks: their Lstm, and connectionist temporal classification."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.recurrent import LSTM, Arrays
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter


@register("Lstm")
class Lstm(LSTM):
    """LSTM with the blobs Wx, Wh and b. From CTPN.

    The bottom is T x N x ...; each pass starts afresh, unless a second bottom gives flags as `cont` does.
    """

    bottom_count, top_count = (1, 2), (1, 1)

    def setup(self) -> None:
        self.size, self.exposed, self.statics = positive(self, "lstm_param.num_output"), 0, 0

    def shapes(self, x: Shape, *flags: Shape) -> list[Shape]:
        return super().shapes(x, *flags or [x[:2]])

    def params(self, x: Shape, *_: Shape) -> list[Param]:
        settings, rows = self.spec.lstm_param, 4 * self.size
        weights = (Param((rows, width), settings.weight_filler) for width in (math.prod(x[2:]), self.size))
        return [*weights, Param((rows,), settings.bias_filler)]

    def cell_grad(self, ops: Ops, slopes: Arrays, *diffs: Array) -> Arrays:
        (dz, dc), bound = super().cell_grad(ops, slopes, *diffs), self.spec.lstm_param.clipping_threshold
        return [ops.xp.clip(dz, -bound, bound) if bound > 0 else dz, dc]

    def forward(self, run: Run, x: Array, *others: Array) -> tuple[list[Array], Any]:
        *flags, wx, wh, bias = others
        cont = (flags[0] != 0).astype(x.dtype) if flags else run.ops.asarray(_starting_once(*x.shape[:2]))
        result = super().forward(run, x, cont, wx, bias, wh)
        run.state = run.state if flags else None
        return result

    def backward(self, run: Run, saved: Any, dy: Array, *_: Array) -> list[Array]:
        dx, _flags, dwx, dbias, dwh = super().backward(run, saved, dy)
        return [dx, *[None] * (len(self.spec.bottom) - 1), dwx, dwh, dbias]

    @property
    def weight_filler(self) -> FillerParameter:
        return self.spec.lstm_param.weight_filler

    def to_onnx(self, b: Builder, x: Value, *others: Any) -> list[Value]:
        *flags, wx, wh, bias = others
        later = (
            flags[0].op("Abs")
            if flags
            else b.count_to(x.shape(0, 1)).unsqueeze(1).op("Expand", x.shape(0, 2))
        )
        return self.onnx_loop(b, x, (later > 0.0).floats(), [], [wx, bias, wh])


def _starting_once(steps: int, streams: int) -> np.ndarray:
    return np.repeat(np.arange(steps)[:, None] > 0, streams, 1).astype(np.float32)


@register("ContinuationIndicator")
class ContinuationIndicator(Layer):
    """An LSTM's `cont`, `time_step` x `batch_size`: 0 in the first step and then 1. From crnn.caffe."""

    bottom_count = (0, 0)

    def shapes(self) -> Shape:
        return tuple(
            positive(self, f"continuation_indicator_param.{name}") for name in ("time_step", "batch_size")
        )

    def forward(self, run: Run) -> tuple[Array, None]:
        return run.ops.asarray(_starting_once(*self.shapes())), None

    def to_onnx(self, b: Builder) -> Value:
        return b.op("Identity", _starting_once(*self.shapes()))


def _need_sequences(layer: Layer, labels: Shape, items: int) -> None:
    if len(labels) < 2 or labels[0] != items:
        raise wrong_shape(layer, 1, labels, f"have a row of labels for each of the {items} items")


def _path_sums(emitted: np.ndarray, states: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The log probability of each state at each step, for paths that begin in `first` or the next."""
    places = np.arange(states.shape[1])
    skips = np.where(states != np.roll(states, 2, axis=1), 0, -np.inf)  # never onto a blank or a repeat
    sums = np.full((len(emitted), len(states), 2 + len(places)), -np.inf)
    reached = np.where((places >= first) & (places <= first + 1), 0, -np.inf)
    for now, emission in zip(sums, emitted):
        now[:, 2:] = reached + emission
        reached = np.logaddexp(np.logaddexp(now[:, 2:], now[:, 1:-1]), now[:, :-2] + skips)
    return sums[..., 2:]


@register("CtcLoss")
class CtcLoss(Layer):
    """The mean of -log(the probability of each label sequence over all its alignments). From crnn.caffe.

    The bottoms are scores before softmax, T x N x `alphabet_size`, and rows of labels, in which `blank_label`
    is padding. As in the fork, the gradient is that of the sum, and labels too many for T steps cost nothing.
    """

    bottom_count = (2, 2)
    fixed_bottoms = (1,)
    is_loss = on_host = True
    family = Family.OUTPUT

    def shapes(self, scores: Shape, labels: Shape) -> Shape:
        settings = self.spec.ctc_loss_param
        if len(scores) != 3 or scores[::2] != (settings.time_step, settings.alphabet_size) or not scores[0]:
            wanted = f"be time_step x N x alphabet_size: {settings.time_step}xNx{settings.alphabet_size}"
            raise wrong_shape(self, 0, scores, wanted)
        if not 0 <= settings.blank_label < scores[2]:
            raise self.error("ctc_loss_param.blank_label", f"blank_label must be from 0 to {scores[2] - 1}")
        _need_sequences(self, labels, scores[1])
        return ()

    def forward(self, run: Run, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blank, (_, items, alphabet) = self.spec.ctc_loss_param.blank_label, scores.shape
        labels = self.indices(run, labels.reshape(items, math.prod(labels.shape[1:])), alphabet, "label")
        # The states are the labels, with a blank before, between and after them.
        states = np.full((items, 2 * labels.shape[1] + 1), blank)
        states[:, 1::2] = np.take_along_axis(labels, np.argsort(labels == blank, axis=1, stable=True), 1)
        last = 2 * (labels != blank).sum(axis=1, keepdims=True)
        logs = scores - np.logaddexp.reduce(scores.astype(float), axis=2, keepdims=True)
        emitted = np.where(
            np.arange(states.shape[1]) <= last, np.take_along_axis(logs, states[None], 2), -np.inf
        )
        ahead = _path_sums(emitted, states, np.zeros_like(last))
        behind = _path_sums(emitted[::-1, :, ::-1], states[:, ::-1], states.shape[1] - 1 - last)[
            ::-1, :, ::-1
        ]
        through = ahead + behind - np.where(np.isfinite(emitted), emitted, 0)
        total = np.logaddexp.reduce(through[0], axis=1)
        possible = total != -np.inf
        total = np.where(possible, total, 0)
        gradient = np.exp(logs) * possible[:, None]
        cells: Any = slice(None), np.arange(items)[:, None], states
        np.subtract.at(gradient, cells, np.exp(through - total[:, None]))
        return np.array(-total.sum() / max(items, 1), scores.dtype), gradient.astype(scores.dtype)

    def backward(self, run: Run, gradient: np.ndarray, dloss: np.ndarray) -> list[np.ndarray]:
        return [gradient * dloss]


@register("LabelsequenceAccuracy")
class LabelsequenceAccuracy(Layer):
    """The share of items that are read right by taking each step's best label, merging repeats and dropping
    `blank_label`. The bottoms are scores, N x T x alphabet, and labels as in CtcLoss. From crnn.caffe.
    """

    bottom_count = (2, 2)
    fixed_bottoms = (0, 1)
    on_host = True
    family = Family.OUTPUT

    def shapes(self, scores: Shape, labels: Shape) -> Shape:
        if len(scores) != 3 or not scores[2]:
            raise wrong_shape(self, 0, scores, "be N x T x alphabet")
        _need_sequences(self, labels, scores[0])
        return ()

    def forward(self, run: Run, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, None]:
        blank, right = self.spec.labelsequence_accuracy_param.blank_label, 0
        for path, truth in zip(scores.argmax(axis=2).tolist(), labels.astype(int)):
            right += [label for label, _ in itertools.groupby(path) if label != blank] == truth[
                truth != blank
            ].tolist()
        return np.array(right / max(len(scores), 1), scores.dtype), None
