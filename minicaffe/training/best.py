"""Keeping the weights of a run's best test, and stopping when no better one comes."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.training.folder import BestRecord, RunFolder
from minicaffe.training.terminal import accuracy_among
from minicaffe.training.watchers import Watcher

if TYPE_CHECKING:
    import numpy as np

    from minicaffe.solver import Solver


def watched_output(solver: Solver) -> str | None:
    """The output of the first test net that says which test is the best, if the solver asks for that."""
    param = solver.param
    if not (param.keep_best or param.patience):
        return None
    outputs = solver.test_nets[0].outputs if solver.test_nets else []
    if not outputs:
        cure = "give test data, or the solver a test_iter"
        raise CaffeError("keep_best and patience need tests, and this run has none", help=cure)
    if param.keep_best and param.keep_best not in outputs:
        cure = did_you_mean(param.keep_best, outputs) or f"its outputs are {', '.join(map(quoted, outputs))}"
        raise CaffeError(f"keep_best: the test net has no output {quoted(param.keep_best)}", help=cure)
    return str(param.keep_best or accuracy_among(dict.fromkeys(outputs, 0.0)) or outputs[-1])


class Best(Watcher):
    """Of equal scores the later is kept, but only a better one renews the patience."""

    def __init__(self, folder: RunFolder, solver: Solver, output: str) -> None:
        self.folder, self.out_of_patience = folder, False
        is_loss = solver.test_nets[0].blob_loss_weights[output] or any(
            x in output.lower() for x in ("loss", "err")
        )
        self.sign = -1 if is_loss else 1
        self.record = folder.best() or BestRecord(output)
        if self.record.output != output:
            self.record = BestRecord(output)
        # A resumed run makes the tests after its snapshot again.
        self.record.tests = [test for test in self.record.tests if test[0] < solver.iter]

    def on_test(self, solver: Solver, index: int, scores: dict[str, np.ndarray]) -> None:
        record = self.record
        if (
            index
            or record.output not in scores
            or not math.isfinite(score := float(f"{scores[record.output].mean():.6g}"))
        ):
            return
        record.tests.append((solver.iter, score))
        earlier = record.weights
        if not earlier or (self.sign * score, solver.iter) > (self.sign * record.score, record.iteration):
            name = f"{Path(self.folder.snapshot_prefix).name}_iter_{solver.iter}_best.caffemodel"
            record.iteration, record.score, record.weights = solver.iter, score, name
            solver.net.save(self.folder.path / name)
        self.folder.save_best(record)
        if earlier and earlier != record.weights:
            (self.folder.path / earlier).unlink(missing_ok=True)
        signed = [self.sign * score for _, score in record.tests]
        since = len(signed) - 1 - signed.index(max(signed))
        if 0 < solver.param.patience <= since and solver.iter < solver.param.max_iter:
            self.out_of_patience = True
            solver.request_stop()

    def note(self, iteration: int, values: dict[str, float]) -> None:
        pass
