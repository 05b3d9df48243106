"""Applying an update rule to a net's parameters."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minicaffe.backends import rules
from minicaffe.backends.ops import Array, Ops
from minicaffe.blob import Blob
from minicaffe.engine.engine import Engine
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.executors.base import Executor, Transaction
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.program.interpreter import Arrays
from minicaffe.program.ir import HISTORY, NORM, PARAM_DIFF, RATES, SECOND_HISTORY, Address, Value
from minicaffe.program.lower_update import Learner, lower_update
from minicaffe.program.passes import eliminate_dead_code
from minicaffe.proto.caffe_pb2 import SolverParameter
from minicaffe.solver.settings import RULES
from minicaffe.synced_array import SyncedArray

_CONSTANTS = operator.attrgetter(
    *("clip_gradients", "delta", "iter_size", "momentum", "momentum2"),
    *("regularization_type", "rms_decay", "weight_decay"),
)


_arrays, _shape = operator.attrgetter("data_slot", "diff_slot"), operator.attrgetter("data_slot.shape")


@dataclasses.dataclass(eq=False)
class Update:
    """The update as a program, and where its inputs and results are stored."""

    transaction: Transaction
    inputs: list[tuple[Value, SyncedArray | None]]  # None for the rates
    results: dict[Address, Value]
    targets: list[tuple[SyncedArray, Value]]
    idle_diffs: list[SyncedArray]  # of the parameters that do not move
    norm: Value | None

    def store(self, ops: Ops, arrays: Arrays) -> None:
        for synced, value in self.targets:
            synced.set(ops, arrays[value])
        for synced in self.idle_diffs:
            if not synced.is_blank:
                synced.clear()


class Optimizer:
    def __init__(self, net: Net, settings: SolverParameter) -> None:
        self.engine, self.parameters, self.settings = net.engine, net.parameters, settings
        self.rule = RULES[settings.type]
        self.corrects_rate = self.rule in (rules.ADAM, rules.ADAMW)
        learnable, dtype = self.parameters.learnable, self.engine.state.dtype
        self._parts = [(node, part) for node, part, _ in learnable]
        # All the first histories and then all the second, as in a snapshot.
        self._histories = {
            Address(kind, node.index, part): SyncedArray(blob.shape, dtype, is_param=True)
            for kind in (HISTORY, SECOND_HISTORY)[: rules.HISTORY_LENGTH[self.rule]]
            for node, part, blob in learnable
        }
        self.history = list(self._histories.values())
        self._frozen_histories = [
            history for (node, part), history in zip(self._parts, self.history) if not node.lr_mults[part]
        ]
        self._rates = np.zeros(2)
        self._key: Any = None
        self.last_update: Update

    def constants(self) -> tuple[Any, ...]:
        """The settings that `apply` reads, which a script may change between steps."""
        return _CONSTANTS(self.settings)

    def rates(self, rate: float, iteration: int) -> tuple[float, float]:
        """`rate` with Adam's correction for its averages having started at zero, and `rate` itself."""
        if not self.corrects_rate:
            return rate, rate
        s, t = self.settings, iteration + 1
        return rate * math.sqrt(1 - s.momentum2**t) / (1 - s.momentum**t), rate

    def set_rates(self, rate: float, iteration: int) -> None:
        self._rates[0], self._rates[1] = self.rates(rate, iteration)

    def at(self, address: Address) -> SyncedArray:
        return self._histories[address] if address in self._histories else self.engine.state.at(address)

    def zero_blank_diffs(self, engine: Engine) -> None:
        ops = engine.executor().ops
        for node, part in self._parts:
            if engine.needs[node.index][len(node.bottoms) + part] or node.lr_mults[part]:
                engine.state.params[node.index][part].diff_slot.get(ops)

    def update(self, executor: Executor) -> Update:
        """The program for the settings and the parameters as they are now."""
        blobs = [self.engine.state.params[node.index][part] for node, part in self._parts]
        clips = self.settings.clip_gradients >= 0
        key = (
            *(executor, self.constants(), list(map(_arrays, blobs)), list(map(_shape, blobs))),
            [history.is_blank for history in self._frozen_histories],
            [
                blob.diff_slot.is_blank and not node.lr_mults[part]
                for (node, part), blob in zip(self._parts, blobs)
            ]
            if clips
            else (),
        )
        if key != self._key:
            self.last_update, self._key = self._lowered(executor, blobs), key
        return self.last_update

    def _lowered(self, executor: Executor, blobs: Sequence[Blob]) -> Update:
        s, state = self.settings, self.engine.state
        state.relink()
        second_momentum = s.rms_decay if self.rule == rules.RMSPROP else s.momentum2
        common = rules.Update(
            self.rule, s.regularization_type == "L1", 1, 0, 0, s.momentum, second_momentum, s.delta
        )
        moving, frozen, idle = [], [], []
        for (node, part), blob, history in zip(self._parts, blobs, self.history):
            if state.owners[node.index][part] != (node.index, part):  # a script has tied it to another
                continue
            rate, decay = node.lr_mults[part], s.weight_decay * node.decay_mults[part]
            settings = common._replace(decay=decay * rate if self.rule == rules.ADAMW else decay, rate=rate)
            learner = Learner(node.index, part, node.name, blob.data_slot.shape, settings)
            if rate or not history.is_blank:
                moving.append(learner)
            else:
                idle.append(blob.diff_slot)
                frozen += [learner] * (s.clip_gradients >= 0 and not blob.diff_slot.is_blank)
        tracer, results = lower_update(moving, frozen, state.dtype, s.iter_size, s.clip_gradients)
        program = executor.optimize(eliminate_dead_code(tracer.ops, results.values()))
        transaction = executor.transaction(program)
        inputs = [
            (v, None if v.address.kind == RATES else self.at(v.address))
            for v in transaction.inputs
            if v.address
        ]
        norm = results.pop(Address(NORM), None)
        return Update(transaction, inputs, results, [(self.at(a), v) for a, v in results.items()], idle, norm)

    def apply(self, rate: float, iteration: int, count: Callable[[], None]) -> Array | None:
        """Update every parameter, leaving the update in its diff, and call `count`; or else do none of that.

        Gives the gradient's norm, if it clips.
        """
        executor = self.engine.executor()
        update, ops, arrays = self.update(executor), executor.ops, []
        self.set_rates(rate, iteration)
        for value, synced in update.inputs:
            if synced is None:
                arrays.append(self._rates)
                continue
            if synced.shape != value.shape:
                synced.resize(value.shape)
            arrays.append(
                synced.get(ops)
                if value.address and value.address.kind == PARAM_DIFF
                else synced.writable(ops)
            )
        update.transaction.prepare(arrays)
        try:
            update.transaction.commit()
            return self._finish(update, ops, count)
        except BaseException:
            self._finish(update, ops, count)
            raise

    def _finish(self, update: Update, ops: Ops, count: Callable[[], None]) -> Array | None:
        """It may be interrupted, and done again."""
        if (arrays := update.transaction.outputs) is None:
            return None
        update.store(ops, arrays)
        count()
        return update.norm and arrays[update.norm]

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
        for index, (history, array) in enumerate(zip(self.history, arrays)):
            if array.size != math.prod(history.shape):
                name = quoted(self._parts[index % len(self._parts)][0].name)
                found, wanted = shape_text(array.shape), shape_text(history.shape)
                message = f"{source} has a {found} history for layer {name}, not {wanted}"
                raise CaffeError(message, help=cure)

    def load_history(self, arrays: Sequence[np.ndarray]) -> None:
        for _, _, blob in self.parameters.learnable:
            if not blob.diff_slot.is_blank:  # SGD's last update is its history's own memory
                blob.diff_slot.write(blob.copy_diff())
        for history, array in zip(self.history, arrays):
            history.clear()
            if array.any():
                history.write(array.reshape(history.shape))
