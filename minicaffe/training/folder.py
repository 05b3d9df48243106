"""The folder in which a run keeps what it ran and what came of it."""

from __future__ import annotations

import dataclasses
import glob
import itertools
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats import snapshots
from minicaffe.formats.locks import Lock
from minicaffe.formats.paths import atomic_write, read_text, reporting
from minicaffe.training.options import Options

RUNS = Path("runs")
RECORD = "minicaffe.json"
BEST = "minicaffe.best.json"
_FILES = ("net.prototxt", "solver.prototxt", "deploy.prototxt", "train.log", "metrics.csv")
_OTHERS = (
    "preprocessing.json",
    "preprocessing.binaryproto",
    "events.out.tfevents.*",
    BEST,
    "*_iter_*_best.caffemodel",
)


@dataclass
class Record:
    """What `--resume` needs to know about a run. Its presence marks a folder as a run's."""

    source: str = ""  # the file that was trained
    options: Options = field(default_factory=Options)
    snapshot_prefix: str = ""  # relative to the folder, if it lies inside
    inherited: str = ""  # the stamp of the newest snapshot that was under the prefix before the run began
    renamed: list[str] = field(default_factory=list)  # names that the user's own files had taken
    precision: str | None = None  # if one was named


@dataclass
class BestRecord:
    """The best test of a run that keeps it."""

    output: str  # of the test net
    iteration: int = 0
    score: float = 0
    weights: str = ""  # a file in the folder
    tests: list[tuple[int, float]] = field(default_factory=list)  # the iteration and score of each so far


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def fresh(cls, name: str) -> RunFolder:
        """An empty folder under runs/, made in one step so that runs that start together get one each."""
        path, numbers = RUNS / name, itertools.count(2)
        with reporting("create", path):
            RUNS.mkdir(exist_ok=True)
            while True:
                try:
                    path.mkdir()
                    return cls(path)
                except FileExistsError:
                    path = RUNS / f"{name}-{next(numbers)}"

    @classmethod
    def latest(cls, source: Path | None) -> RunFolder | None:
        """The run under runs/ that was last started or resumed, of those of `source` if that is given."""
        records = sorted(RUNS.glob(f"*/{RECORD}"), key=os.path.getmtime, reverse=True)
        folders = (cls(path.parent) for path in records)
        return next((folder for folder in folders if source is None or folder.is_run_of(source)), None)

    @property
    def is_run(self) -> bool:
        return (self.path / RECORD).is_file()

    def is_run_of(self, source: Path) -> bool:
        return self.is_run and (self.path / self.record.source).resolve() == source.resolve()

    def route_to(self, source: Path) -> str:
        """A relative path, which still holds when a whole project moves; between drives there is none."""
        here, there = self.path.resolve(), source.resolve()
        return Path(os.path.relpath(there, here) if here.drive == there.drive else there).as_posix()

    @cached_property
    def record(self) -> Record:
        if not self.is_run:
            return Record()
        try:
            fields = json.loads(read_text(self.path / RECORD))
            return Record(**fields | {"options": Options(**fields["options"])})
        except (ValueError, TypeError, KeyError) as error:
            raise CaffeError(f"{quoted(self.path / RECORD)} is damaged: {error}") from None

    def file(self, name: str) -> Path:
        """One of the run's own files, such as "deploy.prototxt"."""
        return self.path / (f"minicaffe.{name}" if name in self.record.renamed else name)

    @property
    def snapshot_prefix(self) -> str:
        return os.path.join(self.path, self.record.snapshot_prefix)

    def newest_state(self) -> Path | None:
        """The last snapshot that this run saved, whatever others have left under the same prefix."""
        state = snapshots.newest(self.snapshot_prefix)
        return None if state is None or _stamp(state) == self.record.inherited else state

    def best(self) -> BestRecord | None:
        if not (self.path / BEST).is_file():
            return None
        try:
            record = BestRecord(**json.loads(read_text(self.path / BEST)))
        except (ValueError, TypeError) as error:
            raise CaffeError(f"{quoted(self.path / BEST)} is damaged: {error}") from None
        return record if (self.path / record.weights).is_file() else None

    def save_best(self, record: BestRecord | None) -> None:
        """With None, the run no longer keeps its best weights. Their file stays."""
        if record is None:
            (self.path / BEST).unlink(missing_ok=True)
            return
        with atomic_write(self.path / BEST) as file:
            file.write(json.dumps(dataclasses.asdict(record)).encode() + b"\n")

    def weights(self) -> Path:
        """Those of the best test if the run keeps them, and else the newest."""
        if best := self.best():
            return self.path / best.weights
        state = self.newest_state()
        if state is None:
            raise MissingData(f"the run in {quoted(self.path)} has saved no weights")
        return snapshots.weights_beside(state)

    def lock(self) -> Lock:
        """Make the folder if need be, and keep other processes' runs out of it."""
        with reporting("write in", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        return Lock(self.path / f".{RECORD}.lock", f"the folder {quoted(self.path)}", "choose another --out")

    def begin(self, source: Path, prefix: str) -> Path | None:
        """Make room for a new run. Gives the folder to which an earlier run was moved, if there was one."""
        with reporting("write in", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            aside = self._move_aside() if self.is_run else None
        renamed = [name for name in _FILES if os.path.lexists(self.path / name)]
        self.record = Record(
            self.route_to(source), inherited=_stamp(snapshots.newest(prefix)), renamed=renamed
        )
        return aside

    def save_record(self, options: Options, prefix: str, precision: str | None) -> None:
        inside = Path(os.path.dirname(prefix)).resolve() == self.path.resolve()
        self.record.snapshot_prefix = os.path.basename(prefix) if inside else os.path.abspath(prefix)
        self.record.options, self.record.precision = options, precision
        with atomic_write(self.path / RECORD) as file:
            file.write(json.dumps(dataclasses.asdict(self.record), indent=1).encode() + b"\n")

    def _move_aside(self) -> Path:
        places = (self.path / f"previous_{number}" for number in itertools.count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        aside.mkdir()
        patterns = [*(self.file(name).name for name in _FILES), *_OTHERS, RECORD]
        if not os.path.isabs(self.record.snapshot_prefix):
            patterns.insert(0, f"{glob.escape(self.record.snapshot_prefix)}_iter_*")
        for pattern in patterns:
            for path in list(self.path.glob(pattern)):
                path.rename(aside / path.name)
        return aside


def _stamp(state: Path | None) -> str:
    return f"{state.name} {state.stat().st_mtime_ns}" if state else ""
