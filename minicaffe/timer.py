"""`caffe.Timer`."""

import time


class Timer:
    """A stopwatch. Reading `ms` stops it."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Start from zero, unless it is running."""
        if self._started is None:
            self._started = time.perf_counter()

    def stop(self) -> None:
        """Stop, and keep the time."""
        if self._started is not None:
            self._seconds = time.perf_counter() - self._started
            self._started = None

    @property
    def ms(self) -> float:
        """The milliseconds from the last start to the last stop."""
        self.stop()
        return self._seconds * 1000
