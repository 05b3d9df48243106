"""Large arrays that a caller gives to `forward`. A program copies its inputs, so their blobs need not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minicaffe.blob import Blob
from minicaffe.engine.engine import Engine
from minicaffe.engine.segment import Segment
from minicaffe.synced_array import Held, SyncedArray

LARGE = 1 << 15  # values, from which a copy takes longer than all this


def forward_with(engine: Engine, first: int, last: int, given: Mapping[Blob, Any]) -> None:
    """Run those layers. The blobs show the caller's arrays meanwhile, and the program's copies afterwards."""
    ops, parts = engine.executor().ops, engine.forward_parts(first, last)
    is_safe = len(parts) == 1 and not (ops.compiles or any(blob.data_slot.has_live_view for blob in given))
    readers = parts[0].bottom_blobs if is_safe and isinstance(parts[0], Segment) else ()
    borrowed: list[tuple[SyncedArray, Held]] = []
    try:
        for blob, values in given.items():
            synced = blob.data_slot
            if blob in readers and _is_laid_out_alike(values, synced):
                source = Held(
                    ops, values.reshape(-1).reshape(values.shape)
                )  # axes of 1 get the usual strides
                borrowed.append((synced, source))
                synced.defer(source, None, synced.shape)
            else:
                synced.write(values)
        engine.forward(first, last)
    finally:
        for synced, source in borrowed:
            if synced.source is source:  # and not the result of a layer that works in place
                record = engine.state.latest[last]
                copy = record and record.copy_of(synced)
                source.array = source.array.copy() if copy is None else copy


def _is_laid_out_alike(values: Any, synced: SyncedArray) -> bool:
    return (
        type(values) is np.ndarray
        and (values.shape, values.dtype) == (synced.shape, synced.dtype)
        and values.flags.c_contiguous
    )
