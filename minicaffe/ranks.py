"""This thread's place among several solvers, which decides its share of the training records."""

import threading

from minicaffe.errors import CaffeError


class _Place(threading.local):
    count = 1
    rank = 0


_place = _Place()


def solver_count() -> int:
    """How many solvers share the training records."""
    return _place.count


def solver_rank() -> int:
    """Which of them this thread is, from 0."""
    return _place.rank


def set_solver_count(count: int) -> None:
    """Have new TRAIN data layers give one in `count` of their items."""
    if count < 1:
        raise CaffeError(f"the solver count must be at least 1, got {count}")
    _place.count = count


def set_solver_rank(rank: int) -> None:
    """Have new TRAIN data layers give the items whose index, modulo the solver count, is `rank`."""
    if rank < 0:
        raise CaffeError(f"the solver rank must not be negative, got {rank}")
    _place.rank = rank


def place_solver(rank: int, count: int) -> None:
    _place.rank, _place.count = rank, count


def set_multiprocess(enabled: bool) -> None:
    """Accepted for scripts that call it. In Caffe it only told NCCL how to wait."""


def has_nccl() -> bool:
    """Always false: one process drives all its GPUs."""
    return False


class NCCL:
    """Caffe's exchange of gradients between processes. Scripts ask `has_nccl()` before they use it."""

    def __init__(self, solver: object, uid: object) -> None:
        self.new_uid()

    @staticmethod
    def new_uid() -> str:
        raise CaffeError(
            "minicaffe has no caffe.NCCL", help="train on several GPUs with: minicaffe train --gpu all"
        )
