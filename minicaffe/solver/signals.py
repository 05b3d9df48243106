"""Saving a script's run before a signal ends it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def deferred(request_stop: Callable[[], None]) -> Iterator[list[int]]:
    """Turn a signal that would end the script into `request_stop`, and let it act afterwards.

    Gives the signals received. A second one acts at once, and a handler of the script's own stays.
    """
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {number: old for number in _ENDING if is_main and (old := signal.getsignal(number)) in defaults}
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(number: int, _: object) -> None:
        restore()
        received.append(number)
        request_stop()

    for number in before:
        signal.signal(number, handle)
    try:
        yield received
    finally:
        restore()
    for number in received:
        signal.raise_signal(number)
