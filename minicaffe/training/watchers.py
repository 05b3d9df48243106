"""Solver observers that keep something: the last scores, metrics files, timed snapshots."""

from __future__ import annotations

import csv
import io
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.paths import atomic_write, read_text
from minicaffe.log import logger
from minicaffe.training.logs import phase_of_test

if TYPE_CHECKING:
    import numpy as np

    from minicaffe.solver import Solver

AUTOSAVE_SECONDS = 600


class Watcher:
    """Sees a run as named numbers: "loss" and "lr" at each step, "test accuracy" and such at each test."""

    def on_step(self, solver: Solver, loss: float, rate: float) -> None:
        self.note(solver.iter - 1, {"loss": loss, "lr": rate})  # the step has already been counted

    def on_test(self, solver: Solver, index: int, scores: dict[str, np.ndarray]) -> None:
        means = {_column(index, name): float(score.mean()) for name, score in scores.items() if score.size}
        self.note(solver.iter, means)

    def note(self, iteration: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


def _column(index: int, output: str) -> str:
    return f"{phase_of_test(index)} {output}"


class Latest(Watcher):
    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.tested_at: int | None = None

    def note(self, iteration: int, values: dict[str, float]) -> None:
        self.values |= values
        if "lr" not in values:
            self.tested_at = iteration


class MetricsFile(Watcher):
    """A CSV row for each step and each test. A resumed run keeps the rows from before its snapshot."""

    def __init__(self, path: Path, solver: Solver) -> None:
        outputs = [_column(index, name) for index, net in enumerate(solver.test_nets) for name in net.outputs]
        earlier = csv.DictReader(io.StringIO(read_text(path) if path.exists() else ""))
        columns = list(
            dict.fromkeys(["iteration", "seconds", "loss", "lr", *outputs, *(earlier.fieldnames or ())])
        )
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        self.start, seconds = time.monotonic(), 0.0
        for row in earlier:
            with suppress(ValueError, TypeError, KeyError):  # a kill may have cut the last row short
                if int(row["iteration"]) < solver.iter:
                    seconds = float(row["seconds"])
                    writer.writerow(row)
        self.start -= seconds
        with atomic_write(path) as file:
            file.write(text.getvalue().encode(errors="replace"))
        self.path = path
        self.file = path.open("a", buffering=1, encoding="utf-8", newline="")
        self.writer = csv.DictWriter(self.file, columns, lineterminator="\n")

    def note(self, iteration: int, values: dict[str, float]) -> None:
        if self.file.closed:
            return
        row = {"iteration": iteration, "seconds": f"{time.monotonic() - self.start:.3f}"}
        try:
            self.writer.writerow(row | {name: f"{value:g}" for name, value in values.items()})
        except OSError as error:  # the weights matter more, and there may be room for them by the end
            logger.warning(f"Training goes on without {quoted(self.path)}: {error.strerror}")
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()


def summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        cure = 'pip install "minicaffe[tensorboard]"'
        raise CaffeError("--tensorboard needs the tensorboardX package", help=cure) from None
    return SummaryWriter


class TensorBoard(Watcher):
    def __init__(self, folder: Path, solver: Solver) -> None:
        self.writer = summary_writer()(str(folder.absolute()), purge_step=solver.iter or None, flush_secs=10)

    def note(self, iteration: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            tag = f"train/{name}" if "lr" in values else name.replace(" ", "/", 1)
            self.writer.add_scalar(tag, value, iteration)

    def close(self) -> None:
        self.writer.close()


class Autosave(Watcher):
    """Asks for a snapshot every ten minutes. Each replaces the one before, so a long run fills no disk."""

    def __init__(self) -> None:
        self.due = time.monotonic() + AUTOSAVE_SECONDS
        self.asked = False
        self.earlier: tuple[Path, Path] | None = None  # the last snapshot at the time of asking
        self.kept: tuple[Path, ...] = ()

    def on_step(self, solver: Solver, loss: float, rate: float) -> None:
        if self.asked and solver.last_snapshot and solver.last_snapshot != self.earlier:
            for path in reversed(self.kept):
                Path(path).unlink(missing_ok=True)
            self.kept, self.asked = solver.last_snapshot, False
            self.due = time.monotonic() + AUTOSAVE_SECONDS
        elif not self.asked and time.monotonic() >= self.due:
            solver.request_snapshot()  # on a GPU, more steps may be reported before it is saved
            self.asked, self.earlier = True, solver.last_snapshot

    def note(self, iteration: int, values: dict[str, float]) -> None:
        pass
