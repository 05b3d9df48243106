"""argparse, taught the spellings of gflags, which Caffe's tools use."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats.command_lines import expand_wildcards
from minicaffe.log import STDERR_THRESHOLD, glog_variable
from minicaffe.version import VERSION

_FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
_GLOG_SWITCHES = (
    "colorlogtostderr", "drop-log-memory", "log-prefix", "stop-logging-if-full-disk", "symbolize-stacktrace",
    "timestamp-in-logfile-name",
)  # fmt: skip
_GLOG_VALUES = (
    "v", "vmodule", "log-backtrace-at", "log-link", "logbuflevel", "logbufsecs", "logfile-mode",
    "max-log-size",
)  # fmt: skip


def positive(text: str) -> int:
    """The argparse type of a count that cannot be zero."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {quoted(text)}")
    return int(text)


def comma_list(text: str) -> list[str]:
    return [item for item in text.split(",") if item]


class Parser(argparse.ArgumentParser):
    """Takes `-flag value`, `--flag value`, `-flag=value` and `--flag=value`, with "-" or "_" in the name,
    anywhere among the other words; and for a switch `--flag`, `--noflag` and `--flag=false`.

    It comes with the flags that every command has.
    """

    verbatim: str | None = None  # the argument that takes all words after the first operand, as they are

    def __init__(
        self, prog: str, description: str, version: str = f"minicaffe {VERSION}", **options: Any
    ) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=formatter, add_help=False, **options)
        common = self.add_argument_group("common options")
        common.add_argument("-h", "--help", action="help", help="show this help")
        common.add_argument("--version", action="version", version=version, help="show the version")
        common.add_argument("--threads", type=positive, metavar="N", help="CPU threads (default: all cores)")
        common.add_argument(
            "--no-winograd", action="store_true", help="convolve directly: slower, but more exact"
        )
        common.add_argument("--plain", action="store_true", help="run op by op, with no optimisation")
        common.add_argument(
            "--fork", metavar="OWNER/NAME", help="the fork of Caffe that the net was written for"
        )
        common.add_argument(
            "--plugin", action="append", default=[], metavar="MODULE", help="import layers from this"
        )
        common.add_argument("--flagfile", help=argparse.SUPPRESS)
        # glog's flags. Those that only tune its own output are accepted and change nothing.
        hide = functools.partial(common.add_argument, help=argparse.SUPPRESS)
        hide("--minloglevel", type=int)
        hide("--log-dir", default=glog_variable("log_dir"))
        hide("--logtostderr", action="store_true", default=_TRUTH.get(glog_variable("logtostderr").lower()))
        hide("--alsologtostderr", action="store_true", default=True)  # as Caffe's tools set it
        hide("--no-alsologtostderr", action="store_false", dest="alsologtostderr")
        threshold = glog_variable("stderrthreshold")
        hide("--stderrthreshold", type=int, default=threshold if threshold.isdecimal() else STDERR_THRESHOLD)
        for name in _GLOG_SWITCHES:
            hide(f"--{name}", action="store_true")
        for name in _GLOG_VALUES:
            hide(f"--{name}")

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        flags: list[list[str]] = []
        operands: list[str] = []
        pending = list(words)
        while pending and not (self.verbatim and operands):
            word = pending.pop(0)
            if word == "--":
                count = 1 if self.verbatim else len(pending)
                operands, pending = operands + pending[:count], pending[count:]
                break
            if match := _FLAG.fullmatch(word):
                self._take_flag(match[1], match[2], pending, flags)
            else:
                operands.append(word)
        spelled = [word for flag in flags for word in flag]
        args = self.parse_args([*spelled, "--", *expand_wildcards(operands)] if operands else spelled)
        if self.verbatim:
            setattr(args, self.verbatim, pending)
        return args

    def error(self, message: str) -> NoReturn:
        raise CaffeError(message.replace(": -- ", ": "), help=f"see {self.prog} --help")

    def _take_flag(self, name: str, value: str | None, pending: list[str], flags: list[list[str]]) -> None:
        """Add one flag to `flags` in argparse's spelling, taking its value from `pending` if need be."""
        options = {_folded(option): option for option in self._option_string_actions}
        option = options.get(_folded(name))
        if option is None and name.startswith("no") and value is None:
            option, value = options.get(_folded(name[2:])), "false"
            if option and self._option_string_actions[option].nargs != 0:
                option = None
        if option is None:
            cure = did_you_mean(f"--{name}", options.values()) or f"see {self.prog} --help"
            raise CaffeError(f"unknown command line flag '{name}'", help=cure)

        count = self._option_string_actions[option].nargs
        if count == 0:
            truth = _TRUTH.get("true" if value is None else value.lower())
            if truth is None:
                self.error(f"{option} must be true or false, got {quoted(value)}")
            flags[:] = [flag for flag in flags if flag != [option]]
            if truth:
                flags.append([option])
            elif opposite := options.get(f"no-{_folded(option)}"):
                flags.append([opposite])
        elif count is None:
            if value is None and not pending:
                self.error(f"{option} needs a value")
            value = pending.pop(0) if value is None else value
            if option == "--flagfile":
                pending[:0] = _flags_in(Path(value))
            else:
                flags.append([f"{option}={value}"])
        else:
            values = [] if value is None else [value]
            most = count if isinstance(count, int) else 1 if count == "?" else len(pending) + 1
            while pending and len(values) < most and pending[0] != "--" and not _FLAG.fullmatch(pending[0]):
                values.append(pending.pop(0))
            flags.append([option, *values])


def _folded(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


def _flags_in(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """The flags of a gflags flag file: one `--flag=value` a line."""
    from minicaffe.formats.paths import read_text

    if path.resolve() in parents:
        raise CaffeError(f"the flag file {quoted(path)} includes itself")
    for line in map(str.strip, read_text(path).splitlines()):
        match = _FLAG.fullmatch(line)
        if match and match[1] == "flagfile" and match[2]:
            yield from _flags_in(Path(match[2]), (*parents, path.resolve()))
        elif match:
            yield line
        elif line and not line.startswith("#"):
            raise CaffeError(f"{path}: {quoted(line)} is not a flag", help="write one --flag=value a line")
