"""Looking at the programs that really run: their text, and each layer's share of their time."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.backends.devices import choice
from minicaffe.engine.engine import Engine, Schedule
from minicaffe.engine.segment import Segment
from minicaffe.proto.caffe_pb2 import TRAIN

WARM_UP = 3  # passes after which a program plays from its tape; a backward one needs twice as many


class _Clock:
    def __init__(self, layers: int) -> None:
        self.seconds, self.last = [[0.0, 0.0] for _ in range(layers)], 0.0

    def tick(self, origin: Sequence[Any]) -> None:
        now = time.perf_counter()
        self.seconds[origin[0]][origin[2]] += now - self.last
        self.last = now


class Profiler:
    """It has programs of its own, with a tick after each layer, so that it leaves the net's as they are."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._schedules: dict[tuple[bool, bool], Schedule] = {}
        self._warm: set[Any] = set()

    @functools.cached_property
    def _clock(self) -> _Clock:
        return _Clock(len(self.engine.graph.nodes))

    def time_layers(self, iterations: int, backward: bool) -> np.ndarray:
        """A row for each layer: its mean seconds forward and backward."""
        seconds = self._measure(iterations, backward)
        if backward and self.engine.graph.phase != TRAIN:  # inference keeps nothing for backward
            seconds[:, 0] = self._measure(iterations, False)[:, 0]
        return seconds

    def _measure(self, iterations: int, backward: bool) -> np.ndarray:
        if not choice.gpu:
            return self._run(iterations, backward, ticks=True)[0]
        # A compiled program has no layers left. Run op by op for their shares, and as it is for its time.
        was_plain, choice.is_plain = choice.is_plain, True
        try:
            shares, _ = self._run(iterations, backward, ticks=True)
        finally:
            choice.is_plain = was_plain
        return shares * self._run(iterations, backward, ticks=False)[1] / (shares.sum() or 1)

    def _run(self, iterations: int, backward: bool, ticks: bool) -> tuple[np.ndarray, float]:
        engine, clock, own = self.engine, self._clock, self.engine.schedule
        schedule = self._schedules.setdefault((backward, ticks), Schedule(clock.tick if ticks else None))
        try:
            engine.schedule = schedule
            key = backward, ticks, engine.executor(), tuple(blob.shape for blob in engine.state.blobs)
            for _ in range(0 if key in self._warm else WARM_UP * (1 + backward)):
                self._pass(backward)
            self._warm.add(key)
            clock.seconds, start = [[0.0, 0.0] for _ in clock.seconds], time.perf_counter()
            for _ in range(iterations):
                self._pass(backward)
            engine.executor().ops.tick(lambda: None)
        finally:
            engine.schedule = own
        return np.array(clock.seconds).reshape(-1, 2) / iterations, (time.perf_counter() - start) / iterations

    def _pass(self, backward: bool) -> None:
        engine, last = self.engine, len(self.engine.graph.nodes) - 1
        trains = backward and engine.graph.phase == TRAIN
        if backward:
            engine.state.clear_param_diffs()
        self._clock.last = time.perf_counter()
        engine.forward(0, last, trains, engine.needs if trains and engine.is_one_program else None)
        if backward and not (trains and engine.is_one_program):
            engine.backward(last, 0, trains)

    def program_text(self) -> str:
        engine, texts = self.engine, []
        trains = engine.graph.phase == TRAIN
        needs = engine.needs if trains and engine.is_one_program else None
        for part in engine.forward_parts(0, len(engine.graph.nodes) - 1):
            if isinstance(part, Segment):
                texts.append(part.forward_plan(engine.executor(), trains, needs).text(engine.state))
            else:
                texts.append(f"# {part.node.name} runs on real arrays, outside any program")
        return "\n\n".join(texts)
