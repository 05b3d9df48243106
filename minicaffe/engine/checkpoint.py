"""What a training iteration changes before its update, so that one that fails can be undone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Ops
from minicaffe.engine.engine import Engine, Position
from minicaffe.proto.caffe_pb2 import TRAIN


class Checkpoint(NamedTuple):
    position: Position
    ops: Ops
    statistics: list[Array] | np.ndarray  # on the CPU, where they are written in place, one copy of them all


class Checkpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parts = [
            (node.index, part)
            for node in engine.graph.nodes
            for part, param in enumerate(node.params)
            if (not param.learned or node.layer.assigns_weights) and engine.graph.phase == TRAIN
        ]
        self.has_statistics = bool(self._parts)

    def take(self) -> Checkpoint:
        ops, params = self._engine.executor().ops, self._engine.state.params
        arrays = [params[node][part].data_slot.get(ops) for node, part in self._parts]
        return Checkpoint(
            self._engine.position,
            ops,
            np.concatenate(arrays, None) if arrays and not ops.compiles else arrays,
        )

    def go_back(self, checkpoint: Checkpoint, skips_batch: bool, passes: int = 0) -> None:
        """To so many `passes` after it, in a net without statistics. With `skips_batch`, data layers stay."""
        engine, (position, ops, saved) = self._engine, checkpoint
        counts = [count + passes for count in position.counts]
        for index in engine.eager if skips_batch else ():
            counts[index] = engine.state.counts.of(index)
        engine.position, start = position._replace(counts=counts), 0
        for index, (node, part) in enumerate(self._parts):
            blob = engine.state.params[node][part]
            if isinstance(saved, list):
                blob.data_slot.set(ops, saved[index])
            else:
                blob.write(saved[start : start + blob.count].reshape(blob.shape))
                start += blob.count
        engine.state.clear_param_diffs()
