"""Keeping a second process out of the files that one is writing."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from minicaffe.errors import CaffeError
from minicaffe.log import logger


class Lock:
    """The system's lock on the file at `path`, which ends with its process however that dies.

    Holders within one process share it, since a notebook makes a new solver while the old one is alive.
    """

    def __init__(self, path: Path, what: str, cure: str) -> None:
        import filelock  # slow to import, and only training needs it

        lock = filelock.FileLock(
            os.path.realpath(path), thread_local=False, is_singleton=True, fallback_to_soft=False
        )
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            message = f"another run, which is still going, is using {what}"
            raise CaffeError(message, help=f"wait for it or stop it, or {cure}") from None
        except OSError as error:  # some network file systems have no locks
            logger.warning("Cannot lock %s (%s). Start no second run there.", what, error.strerror or error)
        self.release = weakref.finalize(self, _release, lock if lock.is_locked else None, os.getpid())


def _release(lock: Any, owner: int) -> None:
    if lock is None or os.getpid() != owner:  # a forked child does not hold its parent's lock
        return
    if lock.lock_counter == 1:
        with suppress(OSError):
            os.unlink(lock.lock_file)
    lock.release()
