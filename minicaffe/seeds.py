"""Where each net's randomness starts."""

from __future__ import annotations

import os

import numpy as np

_generator = np.random.default_rng()
_epoch = 0
_is_seeded = False


def set_random_seed(seed: int) -> None:
    """Make all that follows reproducible: new nets' weights and data order, and every net's dropout masks."""
    global _epoch
    seed_new_nets(seed)
    _epoch += 1


def seed_new_nets(seed: int) -> None:
    global _generator, _is_seeded
    _generator, _is_seeded = np.random.default_rng(int(seed) % (1 << 64)), True


def _after_fork() -> None:
    """Without a seed, a worker must not repeat its siblings' weights and masks."""
    global _generator, _epoch
    if not _is_seeded:
        _generator, _epoch = np.random.default_rng(), _epoch + 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def epoch() -> int:
    """How often the seed has changed."""
    return _epoch


def next_seed() -> int:
    return int(_generator.integers(1 << 63))


def derive(seed: int, *path: int) -> int:
    """An unrelated seed for each `path`."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)[0] >> 1)
