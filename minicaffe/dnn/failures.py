"""Errors that `except cv2.error` catches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from minicaffe.errors import CaffeError

P = ParamSpec("P")
T = TypeVar("T")


def raises_opencv_errors(function: Callable[P, T]) -> Callable[P, T]:
    """If the program has imported OpenCV, a CaffeError from `function` is a `cv2.error` too."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except CaffeError as error:
            theirs = getattr(sys.modules.get("cv2"), "error", None)
            if theirs is None or isinstance(error, theirs):
                raise
            both = _joined(theirs)(error.message)
            vars(both).update(vars(error), msg=str(error), err=error.message)
            raise both.with_traceback(error.__traceback__) from error.__cause__

    return call


@functools.cache
def _joined(theirs: type[Exception]) -> type[CaffeError]:
    def __reduce__(error: CaffeError) -> tuple[object, ...]:  # no other process could find this class
        return CaffeError, error.args, vars(error)

    members = {"__module__": CaffeError.__module__, "__reduce__": __reduce__}
    return type("CaffeError", (CaffeError, theirs), members)
