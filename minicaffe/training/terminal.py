"""What a person at a terminal sees in place of Caffe's log: a few plain lines, and a progress bar."""

from __future__ import annotations

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import fmean

from minicaffe import log
from minicaffe.errors import printable
from minicaffe.training.watchers import Watcher


def say(text: str) -> None:
    """Log a line that matters enough to be shown beside the progress bar too."""
    log.logger.info("%s", text, extra=log.HEADLINE, stacklevel=2)


def is_watched() -> bool:
    return sys.stderr.isatty() and log.console.level <= logging.INFO


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = "\n".join(map(printable, record.getMessage().expandtabs().split("\n")))
        return f"warning: {text}" if record.levelno >= logging.WARNING and "warning: " not in text else text


def _is_headline(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or hasattr(record, "headline")


@contextmanager
def headlines_only() -> Iterator[None]:
    """On a terminal, show only warnings and what is said, without Caffe's prefix."""
    if not is_watched():
        yield
        return
    formatter = log.console.formatter
    log.console.setFormatter(_Plain())
    log.console.addFilter(_is_headline)
    try:
        yield
    finally:
        log.console.removeFilter(_is_headline)
        log.console.setFormatter(formatter)


class ProgressBar(Watcher):
    """Iterations, the mean of the recent losses, the last test's accuracy, speed and time left."""

    def __init__(self, done: int, total: int) -> None:
        from rich import progress
        from rich.console import Console

        class Speed(progress.ProgressColumn):
            def render(self, task: progress.Task) -> str:
                speed = task.finished_speed or task.speed
                return "" if not speed else f"{speed:.3g} it/s" if speed < 100 else f"{speed:.0f} it/s"

        self.bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            Speed(),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=Console(stderr=True, soft_wrap=True),
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
            expand=True,
        )
        self.task = self.bar.add_task("starting", total=total, completed=done)
        self.width = len(str(total))
        self.losses: deque[float] = deque(maxlen=20)
        self.accuracy = ""
        self.bar.start()

    def note(self, iteration: int, values: dict[str, float]) -> None:
        if "lr" in values:
            self.losses.append(values["loss"])
        else:
            scores = "  ".join(f"{printable(name)} {value:.4f}" for name, value in values.items())
            with suppress(OSError):  # the terminal has closed, and training goes on
                print(f"iteration {iteration:>{self.width}}  {scores}", file=sys.stderr)
            if name := accuracy_among(values):
                self.accuracy = f"  accuracy {values[name]:.3f}"
        loss = f"loss {fmean(self.losses):#.4g}" if self.losses else ""
        self.bar.update(self.task, completed=iteration + ("lr" in values), description=loss + self.accuracy)

    def close(self) -> None:
        with suppress(OSError):
            self.bar.stop()


def accuracy_among(values: dict[str, float]) -> str | None:
    """The name of the score that is most likely the top-1 accuracy."""
    names = [name for name in values if any(word in name.lower() for word in ("acc", "top-1", "top1"))]
    return min(names, key=len, default=None)
