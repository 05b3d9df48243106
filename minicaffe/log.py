"""Caffe's log lines, on the standard `logging` module."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from minicaffe.errors import printable

# glog's severities, by number.
LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

logger = logging.getLogger("minicaffe")
HEADLINE = {"headline": True}  # the `extra` of a line that is shown beside a progress bar too
FILE_ONLY = {"file_only": True}  # and of one that only log files get


class GlogFormatter(logging.Formatter):
    """`I0102 12:42:57.813416 11415 solver.py:56] message`, the form that log parsers expect."""

    def format(self, record: logging.LogRecord) -> str:
        letter = "F" if record.levelno >= logging.CRITICAL else record.levelname[0]
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        micros = int(record.created % 1 * 1e6)
        lines = ("\t".join(map(printable, line.split("\t"))) for line in record.getMessage().split("\n"))
        origin = f"{threading.get_native_id():5d} {record.filename}:{record.lineno}"
        return f"{letter}{stamp}.{micros:06d} {origin}] " + "\n".join(lines)


class _Console(logging.Handler):
    """Writes to whatever `sys.stderr` is now, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        # A closed terminal, or a `tee` that Ctrl-C has ended, must not keep a run from saving.
        with contextlib.suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk loses the line, where `logging` would print a traceback."""


def set_level(severity: int) -> None:
    """Show only lines of glog severity `severity` (0 to 3) and above on the console."""
    console.setLevel(LEVELS[min(max(severity, 0), 3)])


@contextlib.contextmanager
def only(level: int) -> Iterator[None]:
    """Drop the lines below `level`."""
    before = logger.level
    logger.setLevel(max(level, before))
    try:
        yield
    finally:
        logger.setLevel(before)


@contextlib.contextmanager
def held() -> Iterator[list[logging.LogRecord]]:
    """Also keep every line in a list, for a log file that cannot be opened yet."""
    records: list[logging.LogRecord] = []

    def keep(record: logging.LogRecord) -> bool:
        records.append(record)
        return True

    logger.addFilter(keep)
    try:
        yield records
    finally:
        logger.removeFilter(keep)


@contextlib.contextmanager
def copied_to(path: Path, backlog: Iterable[logging.LogRecord] = ()) -> Iterator[None]:
    """Also append every line to the file at `path`, whatever the console shows."""
    handler = _File(path, encoding="utf-8")
    handler.setFormatter(GlogFormatter())
    for record in backlog:
        handler.emit(record)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):  # on a full disk, the error that matters is another
            handler.close()


def init_log(level: int | None = None, to_stderr: bool = True) -> None:
    """pycaffe's call. The log is on from the start, and always goes to stderr."""
    if level is not None:
        set_level(level)


class _CallableModule(types.ModuleType):
    """`caffe.log(text)` is a function in pycaffe, and here the same name is this module."""

    def __call__(self, text: str) -> None:
        logger.info("%s", text, stacklevel=2)


sys.modules[__name__].__class__ = _CallableModule

console = _Console()
console.setFormatter(GlogFormatter())
console.addFilter(lambda record: not hasattr(record, "file_only"))
logger.addHandler(console)
logger.setLevel(logging.INFO)
logger.propagate = False
_requested = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112 (glog's spelling)
set_level(int(_requested) if _requested.isdecimal() else 0)
