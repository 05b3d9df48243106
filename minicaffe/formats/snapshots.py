"""A run's snapshots: Caffe's names, written so that no good pair of files is ever lost.

Runs may use a prefix in turn, so the highest iteration need not be the latest, and file times do not survive
copying. A state therefore holds a *generation*, which rises when it is saved below an existing iteration.
"""

from __future__ import annotations

import dataclasses
import glob
import itertools
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.hdf5 import import_h5py
from minicaffe.formats.locks import Lock
from minicaffe.formats.paths import PARTIAL, PathLike, atomic_write, native, refuse_escapes, reporting, sync
from minicaffe.formats.state import State, dump_state, read_generation
from minicaffe.formats.weights import SavedLayer, dump_weights
from minicaffe.log import logger

_STATE_NAME = re.compile(r"(.*)_iter_([0-9]+)\.solverstate(\.h5)?", re.S)
_ABANDONED = 600  # seconds after which nobody is still writing a partial file


def prefix_of(solver: Document) -> str:
    """A solver's `snapshot_prefix`. If that is absent or a folder, the solver file's name completes it."""
    prefix, file = solver.message.snapshot_prefix, solver.path or Path("solver")
    refuse_escapes(prefix)
    prefix = native(prefix)
    if not prefix:
        return str(file.with_suffix(""))
    return os.path.join(prefix, file.stem) if os.path.isdir(prefix) or prefix.endswith("/") else prefix


class Snapshots:
    def __init__(self, prefix: PathLike, hdf5: bool = False) -> None:
        self.prefix = os.fspath(prefix)
        self.hdf5 = hdf5
        if hdf5:
            import_h5py()  # now, and not when the first snapshot is due
        self.folder = Path(os.path.dirname(self.prefix))
        self._stem = os.path.basename(self.prefix)
        self._own: set[str] = set()  # the real paths of the states that this run may replace
        self._latest: tuple[int, int] | None = None  # the highest generation and iteration in the folder
        self._aside: Path | None = None
        self._lock: Lock | None = None

    def prepare(self, resumed_from: PathLike | None = None) -> None:
        """Begin or resume a run: find out now, and not after training, whether it can be saved."""
        self._own = {os.path.realpath(resumed_from)} if resumed_from else set()
        self._latest = self._aside = None
        try:
            with reporting("write snapshots in", self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                name = f".{self._stem}_iter_.solverstate.h5"  # with its random part, as long as a real one
                with tempfile.NamedTemporaryFile(dir=self.folder, prefix=name, buffering=0) as probe:
                    probe.write(b"probe")
        except CaffeError as error:
            error.help = "choose another snapshot_prefix or output folder"
            raise
        self.lock()
        for partial in self.folder.glob(f".{glob.escape(self._stem)}_iter_*{PARTIAL}"):
            with suppress(OSError):
                if partial.stat().st_mtime < time.time() - _ABANDONED:
                    partial.unlink()

    def lock(self) -> None:
        """Keep other processes' runs off this prefix, until `unlock` or the end of this object."""
        if self._lock is None:
            path, what = self.folder / f".{self._stem}.lock", f"the snapshot prefix {quoted(self.prefix)}"
            self._lock = Lock(path, what, "choose another snapshot_prefix")

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = self._latest = None

    def save(
        self, iteration: int, name: str, layers: Sequence[SavedLayer], state: State
    ) -> tuple[Path, Path]:
        """Write the weights and the state, and give their paths. On failure the folder is as it was."""
        suffix = ".h5" if self.hdf5 else ""
        weights_name = f"{self.prefix}_iter_{iteration}.caffemodel{suffix}"
        state_name = f"{self.prefix}_iter_{iteration}.solverstate{suffix}"
        pair = Path(weights_name), Path(state_name)
        with reporting("create", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        self.lock()
        if self._latest is None:
            self._latest = max(_states(self.folder).get(self._stem, {}).values(), default=(0, 0))
        generation = self._latest[0] + (iteration < self._latest[1])

        if any(map(os.path.islink, pair)):  # or their targets would be replaced
            self._set_aside(pair)
        # The state takes its name last: where there is one, its weights are whole.
        with atomic_write(state_name) as state_file:
            dump_state(
                state_file, dataclasses.replace(state, learned_net=weights_name), self.hdf5, generation
            )
            sync(state_file)
            with atomic_write(weights_name) as weights_file:
                dump_weights(weights_file, name, layers, self.hdf5)
                sync(weights_file)
                if os.path.realpath(state_name) not in self._own:
                    self._set_aside(pair)
        self._own.add(os.path.realpath(state_name))
        self._latest = generation, iteration

        kind = "HDF5" if self.hdf5 else "binary proto"
        logger.info(f"Snapshotting to {kind} file {weights_name}")
        logger.info(f"Snapshotting solver state to {kind} file {state_name}")
        return pair

    def _set_aside(self, paths: Sequence[Path]) -> None:
        present = [path for path in paths if os.path.lexists(path)]
        if not present:
            return
        if self._aside is None:
            folders = (Path(f"{self.prefix}_previous_{number}") for number in itertools.count(1))
            self._aside = next(folder for folder in folders if not os.path.lexists(folder))
        with reporting("move an earlier run's snapshot to", self._aside):
            self._aside.mkdir(exist_ok=True)
            for path in present:
                path.rename(self._aside / path.name)
        logger.warning(
            f"Moved an earlier run's {' and '.join(path.name for path in present)} to {self._aside}"
        )


def weights_of(state_path: PathLike, state: State) -> Path:
    """The weights that go with a state.

    Its own folder comes first: after a move or a copy, the recorded path may hold another run's weights.
    """
    beside = Path(state_path).parent / PureWindowsPath(state.learned_net).name  # splits at either slash
    for path in (beside, weights_beside(Path(state_path)), Path(state.learned_net)):
        if os.path.isfile(path) and path != Path(state_path):
            return path
    message = f"cannot find {quoted(state.learned_net)}, the weights that go with {quoted(state_path)}"
    raise CaffeError(message, help="put the .caffemodel file in the same folder as the .solverstate file")


def newest(prefix_or_folder: PathLike) -> Path | None:
    """The state that was saved last under a prefix, or else in a folder, of those that have their weights."""
    folder, stem = os.path.split(prefix_or_folder)
    runs = [run for name, run in _states(Path(folder)).items() if name == stem]
    latest = [max(run, key=run.__getitem__) for run in runs or _states(Path(prefix_or_folder)).values()]
    return max(latest, key=os.path.getmtime, default=None)


def weights_beside(state_path: Path) -> Path:
    return state_path.parent / ".caffemodel".join(state_path.name.rsplit(".solverstate", 1))


def _states(folder: Path) -> dict[str, dict[Path, tuple[int, int]]]:
    """The generation and iteration of each state that has its weights, by prefix."""
    runs: dict[str, dict[Path, tuple[int, int]]] = {}
    for path in sorted(folder.glob("*.solverstate*")):
        if (match := _STATE_NAME.fullmatch(path.name)) and path.is_file() and weights_beside(path).is_file():
            runs.setdefault(match[1], {})[path] = read_generation(path), int(match[2])
    return runs
