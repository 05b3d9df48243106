"""What happens round every command: the common flags take effect, and failures become messages."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import minicaffe
from minicaffe import log
from minicaffe.backends import devices
from minicaffe.errors import CaffeError, printable, quoted


def execute(run: Callable[[argparse.Namespace], int | None], args: argparse.Namespace) -> int | None:
    """Call `run(args)` under the flags that all commands have."""
    with contextlib.ExitStack() as stack:
        stack.callback(log.console.setLevel, log.console.level)
        if args.minloglevel is not None:
            log.set_level(args.minloglevel)
        if args.log_dir and not args.logtostderr:
            stack.enter_context(log.copied_to(log.new_file(Path(args.log_dir))))
            if not args.alsologtostderr:
                log.raise_level(args.stderrthreshold)
        if args.threads:
            minicaffe.set_num_threads(args.threads)
        stack.callback(devices.set_precision, devices.choice.precision)
        if args.no_winograd:
            stack.callback(devices.set_winograd, devices.choice.winograd)
            devices.set_winograd(False)
        if args.plain:
            stack.callback(devices.set_plain_execution, devices.choice.is_plain)
            devices.set_plain_execution(True)
        if args.plugin:
            from minicaffe.formats import plugins

            for name in args.plugin:
                plugins.load(name)
        if args.fork:
            stack.callback(minicaffe.set_fork, None)
            minicaffe.set_fork(args.fork)
        return run(args)


def exit_status(command: Callable[[], int | None]) -> int:
    """Call `command`. A user's mistake is printed as one message; a fault in code keeps its traceback."""
    _write_utf8_on_windows()
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, in a locale that cannot spell a name
        sys.stdout.reconfigure(errors="backslashreplace")
    status = _status(command)
    if status and devices.choice.hosts > 1:
        from minicaffe.backends.jax.hosts import leave

        leave(status)
    return status


def _write_utf8_on_windows() -> None:
    """There, output to a file or a pipe is in a code page that cannot spell most names."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _status(command: Callable[[], int | None]) -> int:
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return 130
    except (CaffeError, OSError, MemoryError, UnicodeEncodeError) as error:
        if _raised_by_python_layer(error):
            raise
        if isinstance(error, BrokenPipeError):  # as under `| head`; Python would complain again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(_as_caffe_error(error).render(), file=sys.stderr)
        return 1


def _as_caffe_error(error: Exception) -> CaffeError:
    if isinstance(error, CaffeError):
        return error
    if isinstance(error, MemoryError):
        return CaffeError(f"out of memory. {error}".strip(), help="try a smaller batch size")
    if isinstance(error, UnicodeEncodeError):
        message = f"the name {quoted(error.object[:200])} is not {error.encoding.upper()} text"
        return CaffeError(message, help="use UTF-8 for the name and for the locale, or set PYTHONUTF8=1")
    if isinstance(error, OSError) and error.filename:
        return CaffeError(f"{printable(str(error.filename))}: {error.strerror}")
    return CaffeError(printable(str(error)))


def _raised_by_python_layer(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, CaffeError) and "minicaffe.layers.python" in modules
