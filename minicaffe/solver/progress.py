"""A net's place in its data and its random numbers, as a snapshot holds it."""

from __future__ import annotations

import numpy as np

from minicaffe.engine.engine import Position
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.state import NetProgress, State
from minicaffe.log import logger
from minicaffe.net import Net


def progress_of(net: Net) -> NetProgress:
    seed, origins, counts, carried = net.engine.position
    states = {index: [np.asarray(x) for x in state] for index, state in carried.items()}
    return NetProgress(list(map(int, counts)), states, seed, list(map(int, origins)))


def resume(net: Net, seed: int, progress: NetProgress) -> None:
    count = len(net.layers)
    if len(progress.counts) != count:
        logger.warning("The net has changed since the snapshot, so its data starts again from the beginning.")
        return
    net.graph.reseed(seed)
    origins = progress.mask_origins if len(progress.mask_origins) == count else [0] * count
    net.engine.position = Position(progress.mask_seed, origins, progress.counts, dict(progress.carried))


def check_solver_type(state: State, own: str, source: str) -> None:
    if state.progress and (writer := state.progress.solver_type) != own:
        message = f"{source} was written by a {quoted(writer)} solver, and this is {quoted(own)}"
        raise CaffeError(message, help="to change the solver type, start from the weights with --weights")
