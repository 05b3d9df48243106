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
STDERR_THRESHOLD = 2  # the least severity that glog shows beside a log file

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


def raise_level(severity: int) -> None:
    """Like `set_level`, but it never shows more than before."""
    before = console.level
    set_level(severity)
    console.setLevel(max(before, console.level))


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


def glog_variable(name: str) -> str:
    """The value that the environment gives one of glog's flags."""
    return os.environ.get(f"GLOG_{name}", "")


def new_file(folder: Path) -> Path:
    """A fresh name in `folder`, and the link `caffe.INFO` that glog keeps to the newest."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"caffe.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    link = folder / "caffe.INFO"
    with contextlib.suppress(OSError):  # it may be another user's
        if sys.platform == "win32":  # where few may make a symbolic link
            path.touch()
            link.unlink(missing_ok=True)
            link.hardlink_to(path)
        else:
            if link.is_symlink():
                link.unlink()
            link.symlink_to(path.name)
    return path


def init_log(level: int | None = None, to_stderr: bool | None = None) -> None:
    """pycaffe's call. The log is on stderr from the start; `GLOG_log_dir` now gets a copy.

    With `to_stderr` false it goes to a file, and stderr keeps the lines from `GLOG_stderrthreshold` up.
    """
    _script_file.close()
    if level is not None:
        set_level(level)
    if to_stderr is None:
        to_stderr = _is_set("logtostderr") or None
    if to_stderr or (to_stderr is None and not glog_variable("log_dir")):
        return
    import tempfile  # slow, and seldom needed

    folder = Path(glog_variable("log_dir") or tempfile.gettempdir())
    try:
        _script_file.enter_context(copied_to(new_file(folder)))
    except OSError as error:
        logger.warning("Cannot write a log in %s: %s", folder, error.strerror)
        return
    threshold = glog_variable("stderrthreshold")
    if not _is_set("alsologtostderr") and (threshold.isdecimal() or to_stderr is not None):
        raise_level(int(threshold) if threshold.isdecimal() else STDERR_THRESHOLD)


def _is_set(flag: str) -> bool:
    return glog_variable(flag)[:1] in tuple("tTyY1")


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
_script_file = contextlib.ExitStack()  # holds the file that `init_log` opened
_requested = glog_variable("minloglevel")
set_level(int(_requested) if _requested.isdecimal() else 0)
