"""Applying an update rule to a net's parameters, and noticing when they diverge."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.backends import rules
from minicaffe.backends.ops import Array
from minicaffe.blob import Slot
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import SolverParameter
from minicaffe.solver.settings import RULES

_CONSTANTS = operator.attrgetter(
    *("clip_gradients", "delta", "iter_size", "momentum", "momentum2"),
    *("regularization_type", "rms_decay", "weight_decay"),
)


class Optimizer:
    def __init__(self, net: Net, settings: SolverParameter) -> None:
        self.engine, self.learnable, self.settings = net._engine, net._parameters.learnable, settings
        self.rule = RULES[settings.type]
        # All the first histories and then all the second, as in a snapshot.
        self.history = [
            Slot(blob.shape, self.engine.dtype, direct=True)
            for _ in range(rules.HISTORY_LENGTH[self.rule])
            for _, _, blob in self.learnable
        ]

    def constants(self) -> tuple[Any, ...]:
        """The settings that `apply` reads, which a script may change between steps."""
        return _CONSTANTS(self.settings)

    def rates(self, rate: float, iteration: int) -> tuple[float, float]:
        """`rate` with Adam's correction for its averages having started at zero, and `rate` itself."""
        if self.rule not in (rules.ADAM, rules.ADAMW):
            return rate, rate
        s, t = self.settings, iteration + 1
        return rate * math.sqrt(1 - s.momentum2**t) / (1 - s.momentum**t), rate

    def apply(self, step_rate: Any, rate: Any) -> Array | None:
        """Update every parameter, leaving the update in its diff. Gives the gradient's norm, if it clips."""
        ops, s = self.engine.ops, self.settings
        norm, scale = None, 1 / s.iter_size
        if s.clip_gradients >= 0:
            diffs = [blob.diff_slot.get(ops) for _, _, blob in self.learnable if not blob.diff_slot.is_blank]
            norm = ops.xp.sqrt(sum((ops.squared_norm(diff) for diff in diffs), 0.0))
            scale = ops.xp.where(norm > s.clip_gradients, s.clip_gradients / norm, 1) * scale
        common = rules.Update(
            self.rule,
            s.regularization_type == "L1",
            scale,
            0.0,
            0.0,
            s.momentum,
            s.rms_decay if self.rule == rules.RMSPROP else s.momentum2,
            s.delta,
        )
        for index, (node, place, blob) in enumerate(self.learnable):
            slots, shape = self.history[index :: len(self.learnable)], blob.data_slot.shape
            if not node.lr_mults[place] and slots[0].is_blank:
                blob.diff_slot.clear()
                continue
            blob.data_slot.expect_change()
            for slot in (blob.diff_slot, *slots):
                slot.resize(shape)
            decay = s.weight_decay * node.decay_mults[place]
            if self.rule == rules.ADAMW:
                decay = rate * (decay * node.lr_mults[place])
            settings = common._replace(decay=decay, rate=step_rate * node.lr_mults[place])
            gradient = blob.diff_slot.get(ops, evaluated=False)
            weights, change, history = ops.update(
                settings, blob.data_slot.get(ops), gradient, [h.get(ops) for h in slots]
            )
            for slot, value in zip((blob.data_slot, blob.diff_slot, *slots), (weights, change, *history)):
                slot.set(ops, value)
        return norm

    def log_clipping(self, norm: float) -> None:
        limit = self.settings.clip_gradients
        if norm > limit:
            logger.info(
                "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g",
                norm,
                limit,
                limit / norm,
            )

    def check_history(self, arrays: Sequence[np.ndarray], source: str) -> None:
        cure = "resume with the solver type and net that wrote it, or start from its weights with --weights"
        if len(arrays) != len(self.history):
            message = (
                f"{source} has {len(arrays)} history blobs, but this solver and net need {len(self.history)}"
            )
            raise CaffeError(message, help=cure)
        for index, (slot, array) in enumerate(zip(self.history, arrays)):
            if array.size != math.prod(slot.shape):
                name = quoted(self.learnable[index % len(self.learnable)][0].name)
                found, wanted = shape_text(array.shape), shape_text(slot.shape)
                message = f"{source} has a {found} history for layer {name}, not {wanted}"
                raise CaffeError(message, help=cure)

    def load_history(self, arrays: Sequence[np.ndarray]) -> None:
        for slot, array in zip(self.history, arrays):
            slot.clear()
            if array.any():
                slot.write(array.reshape(slot.shape))
