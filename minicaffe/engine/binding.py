"""The parameters of some layers as a pass finds them: their arrays, and which of them keep changing."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.blob import Blob
from minicaffe.engine.state import NetState
from minicaffe.graph import Node
from minicaffe.layers.base import Family
from minicaffe.program.ir import PARAM, Address
from minicaffe.synced_array import PARAMETER_CHANGES, UNSTABLE, SyncedArray

SETTLED = 6  # passes within which a second change is expected to be one of many

_version = operator.attrgetter("data_slot.version")
_synced = operator.attrgetter("data_slot")
_is_param = operator.attrgetter("is_param")


class Binding:
    """What is derived from a *steady* parameter is kept. For a *changing* one it is part of the program.

    Both give the same bits, so a guess from the recent past may decide.
    """

    def __init__(self, state: NetState, nodes: Sequence[Node]) -> None:
        self.parts = [(node, part) for node in nodes for part in range(len(state.params[node.index]))]
        self._vectors = [own for node in nodes if (own := state.params[node.index])]
        self.stamps: list[int] = []  # of each of `parts`; replaced, and never edited
        self.arrays: dict[Address, Array] = {}
        self.shapes: dict[Address, Shape] = {}
        self.changing: frozenset[Address] = frozenset()
        # Each goes up when something else must be made again: a trace; a plan; a list of the arrays.
        self.layout_epoch = self.steady_epoch = self.array_epoch = 0
        self._ops: Ops | None = None
        self._owners: object = None
        self._synced: list[SyncedArray] = []
        self._addresses: list[Address] = []
        self._learned: frozenset[Address] = frozenset()
        self._passes = 0
        self._checked = UNSTABLE  # the latest change to any parameter when `stamps` were found to hold
        self._last_change: dict[Address, int] = {}
        self._filters = [node for node in nodes if node.params and node.layer.family is Family.CONVOLUTION]
        self._counting: dict[Node, tuple[int, bool]] = {}  # with the stamp at which it was found out
        self._exact: dict[bool, frozenset[int]] = {}

    def blobs(self) -> Iterator[Blob]:
        return itertools.chain.from_iterable(self._vectors)

    def versions(self) -> list[int]:
        return list(map(_version, self.blobs()))

    def is_current(self) -> bool:
        """Whether `stamps` still hold."""
        if (latest := PARAMETER_CHANGES.latest) != self._checked:
            if self.versions() != self.stamps:
                return False
            if all(map(_is_param, self._synced)):  # and not another net's activations, which tell nobody
                self._checked = latest
        return True

    def refresh(self, state: NetState, ops: Ops, training: bool) -> None:
        """Look for changes. In `training`, learned parameters are about to have some."""
        self._passes += 1
        if ops is not self._ops or not self.is_current():
            self._take_changes(state, ops)
        if ops.compiles:
            return
        if training:
            if not self._learned <= self.changing:
                self._set_changing(self.changing | self._learned)
        elif self.changing and not self._passes % SETTLED:
            recent = self._passes - SETTLED
            self._set_changing(frozenset(a for a in self.changing if self._last_change.get(a, 0) >= recent))

    def restamp(self) -> None:
        """After a pass has itself written to some, where they lie."""
        self.stamps = [synced.stamp for synced in self._synced]
        self._exact = {}

    def _set_changing(self, changing: frozenset[Address]) -> None:
        if changing != self.changing:
            self.changing, self.steady_epoch = changing, self.steady_epoch + 1

    def _take_changes(self, state: NetState, ops: Ops) -> None:
        synced = list(map(_synced, self.blobs()))
        if synced != self._synced:
            state.relink()
        before, stamps = self.stamps, [each.stamp for each in synced]
        if is_new := (state.owners is not self._owners or ops is not self._ops):
            self._link(state)
            before = [UNSTABLE] * len(stamps)
        changed, unstable, arrays = set(), set(), self.arrays
        for each, address, now, then in zip(synced, self._addresses, stamps, before):
            if now != then or now == UNSTABLE:
                changed.add(address)
                if now == UNSTABLE:
                    unstable.add(address)
                if (array := each.get(ops)) is not arrays.get(address):
                    arrays[address], self.array_epoch = array, self.array_epoch + 1
                    if self.shapes.get(address) != each.shape:
                        self.shapes[address], self.layout_epoch = each.shape, self.layout_epoch + 1
        if not ops.compiles:
            self._note_changes(changed, unstable, is_new)
        self._synced, self._ops, self._exact, self.stamps = synced, ops, {}, stamps

    def _note_changes(self, changed: set[Address], unstable: set[Address], is_new: bool) -> None:
        if news := changed - self.changing:
            recent = self._passes - SETTLED
            again = {address for address in news if self._last_change.get(address, recent) > recent}
            self.changing, self.steady_epoch = self.changing | again | unstable, self.steady_epoch + 1
        if not is_new:
            self._last_change.update(dict.fromkeys(changed, self._passes))

    def _link(self, state: NetState) -> None:
        self._addresses = [Address(PARAM, *state.owners[node.index][part]) for node, part in self.parts]
        rates = (node.lr_mults[part] for node, part in self.parts)
        self._learned = frozenset(itertools.compress(self._addresses, rates))
        self.layout_epoch += state.owners is not self._owners
        self._owners, self.arrays = state.owners, {}

    def counting_nodes(self, state: NetState, training: bool) -> frozenset[int]:
        """The convolutions whose weights count or add up, so that their sums can be exact."""
        if training not in self._exact:
            nodes = [node for node in self._filters if not (training and node.lr_mults[0])]
            for node in nodes:
                synced = state.params[node.index][0].data_slot
                if self._counting.get(node, (UNSTABLE,))[0] != synced.version:
                    self._counting[node] = synced.stamp, _counts(synced.peek())
            self._exact[training] = frozenset(node.index for node in nodes if self._counting[node][1])
        return self._exact[training]


def _counts(weights: np.ndarray) -> bool:
    """Whether they are all equal, or all whole numbers, and not all zero."""
    flat = weights.ravel()
    if not flat.size or (
        flat[0] != flat[-1] and not (flat.item(0).is_integer() and flat.item(-1).is_integer())
    ):
        return False
    is_like = (((part == flat[0]).all() or (part == np.trunc(part)).all()) for part in (flat[:256], flat))
    return all(is_like) and bool(flat.any())
