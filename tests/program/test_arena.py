"""Arrays share the scratch buffer only if they are never alive together."""

import itertools

import numpy as np
import pytest

from minicaffe.backends.cpu.runtime import arena, memory
from minicaffe.backends.cpu.runtime.arena import LINE, SURVIVES, Lifetimes, place

SIZE = 1 << 16


@pytest.mark.parametrize("seed", range(20))
def test_random_lifetimes(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 10_000, 60).tolist()
    ends = [None if rng.random() < 0.1 else min(60, made + int(rng.integers(1, 9))) for made in range(60)]
    _, offsets, size = place(Lifetimes(sizes, ends))
    assert [offset == SURVIVES for offset in offsets] == [end is None for end in ends]
    mortal = [index for index, end in enumerate(ends) if end is not None]
    assert all(offsets[i] % LINE == 0 and 0 <= offsets[i] <= size - sizes[i] for i in mortal)
    for old, new in itertools.combinations(mortal, 2):
        if new < ends[old]:
            assert offsets[old] + sizes[old] <= offsets[new] or offsets[new] + sizes[new] <= offsets[old]
    peak = max(sum(sizes[i] for i in mortal if i <= now < ends[i]) for now in range(60))
    assert size <= 1.5 * peak


def test_nothing_to_place():
    assert place(Lifetimes([], [])).size == place(Lifetimes([100], [None])).size == 0


def chain(allocator, held=None):
    """Ten arrays, each one more than the one before. `held` collects them, which keeps them alive."""
    x = np.uint8(0)
    for _ in range(10):
        x = np.add(x, 1, out=allocator.empty((SIZE,), np.dtype(np.uint8), SIZE))
        if held is not None:
            held.append(x[::2])
    return x, allocator.finish()


def planned():
    placement = place(chain(arena.Meter())[1])
    return arena.Arena(placement, memory.aligned(placement.size))


def test_a_chain_takes_turns_in_two_places_and_its_result_lies_outside():
    allocator = planned()
    result, _ = chain(allocator)
    assert allocator.is_on_plan and allocator.placement.size == 2 * SIZE
    assert (result == 10).all() and not np.shares_memory(result, allocator.scratch)
    assert set(allocator.scratch.tolist()) == {8, 9}


def test_an_array_that_outlives_the_plan_is_not_written_over():
    allocator, held = planned(), []
    chain(allocator, held)
    assert not allocator.is_on_plan
    assert [set(x.tolist()) for x in held] == [{n} for n in range(1, 11)]
