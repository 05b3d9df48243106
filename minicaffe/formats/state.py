"""`.solverstate` files, binary and HDF5."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats import binary, blobs, hdf5, wire
from minicaffe.formats.paths import PathLike, atomic_write, stored_name
from minicaffe.proto import caffe_pb2 as pb

VERSION = 1  # of Progress

_ITER, _LEARNED_NET, _HISTORY, _CURRENT_STEP, _PROGRESS, _GENERATION = 1, 2, 3, 4, 1000, 1001


@dataclass
class NetProgress:
    counts: list[int]  # the forward passes that each layer has made
    carried: dict[int, list[np.ndarray]] = field(default_factory=dict)  # by the layer's index
    mask_seed: int = 0
    mask_origins: list[int] = field(default_factory=list)  # the counts when that seed was set


@dataclass
class Progress:
    """What an exact resume needs and Caffe does not store."""

    solver_type: str
    seed: int  # from 0 to 2**64 - 1
    nets: list[NetProgress]


@dataclass
class State:
    iter: int
    learned_net: str
    current_step: int
    history: list[np.ndarray]  # on reading, these may be read-only and unaligned
    progress: Progress | None = None  # None in Caffe's own files


def read_state(path: PathLike) -> State:
    with binary.opened(path, binary.STATE, hdf5=True) as content:
        state, progress = _read_hdf5(path) if content is None else _decode(content)
        if not (0 <= state.iter < 1 << 31 and 0 <= state.current_step < 1 << 31):
            raise wire.Damaged(f"its iteration is {state.iter}, and its rate step {state.current_step}")
        if progress is not None:
            state.progress = _decode_progress(path, pb.Progress.FromString(progress))
        return state


def _decode(content: memoryview) -> tuple[State, bytes | None]:
    state, progress = State(0, "", 0, []), None
    for number, kind, value in wire.fields(content, outermost=True):
        if (number, kind) == (_ITER, wire.VARINT):
            state.iter = wire.integer(value)
        elif (number, kind) == (_CURRENT_STEP, wire.VARINT):
            state.current_step = wire.integer(value)
        elif (number, kind) == (_LEARNED_NET, wire.BYTES):
            state.learned_net = stored_name(bytes(value))
        elif (number, kind) == (_HISTORY, wire.BYTES):
            state.history.append(blobs.decode(value))
        elif (number, kind) == (_PROGRESS, wire.BYTES):
            progress = bytes(value)
    return state, progress


def _read_hdf5(path: PathLike) -> tuple[State, bytes | None]:
    with hdf5.reading(path, binary.STATE) as items:
        iteration, step = (int(np.asarray(items[name]).item()) for name in ("iter", "current_step"))
        learned = stored_name(np.asarray(items["learned_net"]).item()) if "learned_net" in items else ""
        count = sum(key.startswith("history/") for key in items)
        history = [hdf5.array_of(items[f"history/{index}"]) for index in range(count)]
        progress = np.asarray(items["progress"], np.uint8).tobytes() if "progress" in items else None
        return State(iteration, learned, step, history), progress


def _decode_progress(path: PathLike, stored: pb.Progress) -> Progress:
    if stored.version != VERSION:
        message = (
            f"{quoted(path)} is a snapshot of format {stored.version}; this release reads format {VERSION}"
        )
        raise CaffeError(
            message, help="upgrade minicaffe, or start from the snapshot's weights with --weights"
        )
    nets = [
        NetProgress(
            list(net.counts),
            {
                kept.layer: [blobs.decode(memoryview(blob.SerializeToString())).copy() for blob in kept.blobs]
                for kept in net.carried
            },
            net.mask_seed,
            list(net.mask_origins),
        )
        for net in stored.nets
    ]
    return Progress(str(stored.solver_type), stored.seed, nets)


def read_generation(path: PathLike) -> int:
    """The number that orders runs which share a prefix (see `snapshots`), read without the history."""
    with suppress(OSError, wire.Damaged, CaffeError), open(path, "rb") as file:
        start = file.read(4096)
        if binary.kind_of(path, start) == binary.HDF5:
            with hdf5.reading(path, binary.STATE) as items:
                return int(np.asarray(items.get("generation", 0)).item())
        for number, kind, value in wire.fields(memoryview(start)):
            if (number, kind) == (_GENERATION, wire.VARINT):
                return wire.integer(value)
    return 0


def write_state(path: PathLike, state: State, hdf5: bool = False) -> None:
    with atomic_write(path) as file:
        dump_state(file, state, hdf5)


def dump_state(file: BinaryIO, state: State, as_hdf5: bool, generation: int = 0) -> None:
    progress = _encode_progress(state.progress) if state.progress else None
    learned = os.fsencode(state.learned_net)
    if as_hdf5:
        with hdf5.writing(file) as root:
            _fill_hdf5(root, state, learned, progress, generation)
        return
    # The history comes last, so that a file cut between two fields cannot pass for a whole one.
    head = pb.SolverState(iter=state.iter, current_step=state.current_step, generation=generation or None)
    file.writelines([head.SerializeToString(), *wire.nested(_LEARNED_NET, [learned])])
    if progress:
        file.writelines(wire.nested(_PROGRESS, [progress]))
    for array in state.history:
        file.writelines(wire.nested(_HISTORY, blobs.encode(array)))


def _fill_hdf5(root: Any, state: State, learned: bytes, progress: bytes | None, generation: int) -> None:
    root["iter"] = np.array([state.iter], np.int32)
    root["current_step"] = np.array([state.current_step], np.int32)
    root["learned_net"] = np.array(learned, f"S{len(learned) + 1}")  # Caffe reads up to a NUL
    history = root.create_group("history")
    for index, array in enumerate(state.history):
        history[str(index)] = blobs.as_floats(np.asarray(array))
    if progress:
        root["progress"] = np.frombuffer(progress, np.uint8)
    if generation:
        root["generation"] = generation


def _encode_progress(progress: Progress) -> bytes:
    stored = pb.Progress(version=VERSION, solver_type=progress.solver_type, seed=progress.seed)
    for net in progress.nets:
        entry = stored.nets.add(counts=net.counts, mask_seed=net.mask_seed, mask_origins=net.mask_origins)
        for index, arrays in sorted(net.carried.items()):
            entry.carried.add(layer=index, blobs=map(blobs.array_to_blob, arrays))
    return stored.SerializeToString()
