"""The update on the CPU, played back while the gradients come in the same arrays."""

from __future__ import annotations

import copy

import numpy as np

from minicaffe.backends.ops import Array
from minicaffe.engine.routine import PINNED, Habit, Routine
from minicaffe.solver.optimizer import Optimizer


class RepeatedUpdates:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._habit = optimizer, Habit()
        self._step_rate, self._rate = np.zeros(()), np.zeros(())
        self._setting: object = None

    def apply(self, step_rate: float, rate: float) -> Array | None:
        """As `Optimizer.apply`."""
        optimizer = self._optimizer
        slots = [blob.data_slot for _, _, blob in optimizer.learnable]  # which sharing replaces
        if (setting := (optimizer.constants(), slots)) != self._setting:
            self._habit.drop()
            self._setting = setting
        for slot in slots:
            slot.expect_change()
        self._step_rate[...], self._rate[...] = step_rate, rate
        routine = self._habit.run(lambda: Routine(optimizer.engine.ops, self._work))
        return routine.result if routine else optimizer.apply(step_rate, rate)

    def _work(self, routine: Routine) -> Array | None:
        twin = copy.copy(self._optimizer)
        twin.engine = twin.engine.twin(routine.ops)
        twin.learnable = [(node, i, routine.blob(blob, PINNED, PINNED)) for node, i, blob in twin.learnable]
        twin.history = [routine.slot(slot, PINNED) for slot in twin.history]
        return twin.apply(routine.variable(self._step_rate), routine.variable(self._rate))
