"""What to do about the failures that old scripts still meet, printed after the traceback."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import TracebackType
from typing import Any

_PYTHON_2_SYNTAX = (
    r"Missing parentheses in call|multiple exception types must be|leading zeros in decimal"
    r"|inconsistent use of tabs|parameters cannot be parenthesized"
)
_PYTHON_2_LINE = r"\bprint\b\s*[^\s(]|<>|`|\d[lL]\b|\bur['\"]|^\s*raise \w+\s*,|^\s*exec [^(]"
_PYTHON_2_NAMES = (
    r"name '(xrange|unicode|basestring|long|raw_input|unichr|execfile|reload|reduce)' is not defined"
    r"|No module named '(cPickle|cStringIO|StringIO|Queue|ConfigParser|urllib2|Tkinter|commands|__builtin__)'"
    r"|object has no attribute '(iteritems|iterkeys|itervalues|has_key)'"
    r"|'(o?dict_(keys|values|items)|map|zip|filter)' object is not subscriptable"
    r"|cannot import name 'i(zip|map|filter)' from 'itertools'"
)
_FLOAT_INDEX = (
    r"float(32|64)?' object cannot be interpreted as an integer|a single integer, got '.*\d\.\d"
    r"|slice indices must be integers|only integers, slices|list indices must be .* not (numpy.)?float"
)
_WHOLE_NUMBERS = "Python 2 divided integers with /, and old NumPy took floats as indices: use // or int()"
_IMAGENET_MEAN = (
    "minicaffe does not ship ImageNet's mean image: take python/caffe/imagenet/ilsvrc_2012_mean.npy from "
    "BVLC's Caffe. If the script only averages it, use np.array([104.007, 116.669, 122.679]), in BGR order"
)


def hint(error: BaseException) -> str | None:
    text = str(error)
    if isinstance(error, SyntaxError):
        if re.search(_PYTHON_2_SYNTAX, text) or re.search(_PYTHON_2_LINE, error.text or ""):
            return _conversion(error.filename, tabs=isinstance(error, TabError))
    elif isinstance(error, OSError) and "ilsvrc_2012_mean.npy" in text:
        return _IMAGENET_MEAN
    elif re.search(_PYTHON_2_NAMES, text):
        return _conversion(_last_file(error.__traceback__))
    elif isinstance(error, TypeError | IndexError) and re.search(_FLOAT_INDEX, text):
        return _WHOLE_NUMBERS
    elif "threshold must be non-NAN" in text:
        return "write threshold=sys.maxsize"
    return None


def _conversion(file: str | None, tabs: bool = False) -> str:
    from minicaffe.formats.command_lines import join

    if tabs:
        return (
            "Python 2 took a tab for 8 columns, and Python 3 does not: replace this file's tabs with spaces"
        )
    if not (file and os.path.isfile(file)):  # a notebook's cell
        return "this is Python 2. Rewrite it for Python 3, where / between integers must become //"
    folder = os.path.dirname(file) or os.curdir
    return (
        "this is Python 2. To convert the files in its folder, keeping each original as .bak:\n"
        f"    pip install fissix\n    {join(['python', '-m', 'fissix', '-w', folder])}\n"
        "  Then look at each / between integers, which must become //"
    )


def _last_file(trace: TracebackType | None) -> str | None:
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame.f_code.co_filename if trace else None


def _advise(error: BaseException | None) -> None:
    with contextlib.suppress(Exception):  # the traceback matters more than the hint
        if error and (advice := hint(error)):
            print(f"  help: {advice}", file=sys.stderr)


def _after_cell(result: Any) -> None:
    _advise(result.error_before_exec or result.error_in_exec)


class _Hook:
    def __init__(self) -> None:
        self._report = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._report(kind, error, trace)
        _advise(error)


def install() -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell:
        shell.events.register("post_run_cell", _after_cell)
    elif not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook()
