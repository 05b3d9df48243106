"""`minicaffe train`: find or make the run's folder, build the solver, train, and say what came of it."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from minicaffe import log
from minicaffe.backends.devices import Hardware, choice
from minicaffe.data.datasets import ImageFiles
from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats import command_lines, snapshots
from minicaffe.layers.feed import Feed
from minicaffe.solver import Solver
from minicaffe.training import best, nets, outputs, solving, terminal, watchers
from minicaffe.training.folder import RUNS, RunFolder
from minicaffe.training.models import file_meant
from minicaffe.training.options import Options
from minicaffe.training.plan import make_plan
from minicaffe.training.terminal import say


@dataclass
class Request:
    """One use of the command. Only its `options` and its precision are recorded with the run."""

    file: Path | None  # a net, a solver, or a folder that holds one
    options: Options
    out: Path | None = None
    resume: bool = False
    hardware: Hardware = Hardware()
    sigint: str = "stop"
    sighup: str = "snapshot"


def train(request: Request) -> None:
    with terminal.headlines_only(), ExitStack() as stack:
        _Run(request, stack).train()


class _Run:
    def __init__(self, request: Request, stack: ExitStack) -> None:
        self.request, self.stack = request, stack
        self.watched: str | None = None  # the test output by which the best weights are chosen
        given = request.file and file_meant(request.file)
        self.earlier = self._earlier_run(given)
        self.file = given or self._resumed_file()
        self.options = asked = request.options
        self.hardware = request.hardware
        if self.earlier:
            precision = self.hardware.precision or self.earlier.record.precision
            self.hardware = dataclasses.replace(self.hardware, precision=precision)
            self.options = asked.over(self.earlier.record.options)
            if not self.earlier.is_run_of(self.file):  # its own solver, which has the old options in it
                self.plan = make_plan(self.file, asked)
                return
        self.plan = make_plan(self.file, self.options, self.earlier)

    def _earlier_run(self, source: Path | None) -> RunFolder | None:
        """The run that this one goes on with."""
        file, out, state = self.request.file, self.request.out, self.request.options.snapshot
        if not (self.request.resume or state):
            return None
        if file and RunFolder(file).is_run:
            if out and out.resolve() != file.resolve():
                raise CaffeError("a resumed run stays in its folder", help="leave out --out")
            return RunFolder(file)
        place = out or (Path(state).parent if state else None)
        if place is None and source and RunFolder(source.parent).file("solver.prototxt") == source:
            place = source.parent if RunFolder(source.parent).is_run else None
        folder = RunFolder(place) if place else RunFolder.latest(source)
        if not (folder and folder.is_run):
            return None
        own = folder.file("solver.prototxt").resolve()
        if source and not folder.is_run_of(source) and source.resolve() != own:
            if state:
                return None
            if (folder.path / folder.record.source).exists():
                message = f"the run in {quoted(folder.path)} is not of {quoted(source)}"
                raise CaffeError(message, help=f"to go on with it, use {self._resume_command(folder)}")
            folder.record.source = folder.route_to(source)  # one has moved
        return folder

    def _resumed_file(self) -> Path:
        if self.earlier:
            return self.earlier.file("solver.prototxt")
        if self.request.resume:
            raise MissingData(f"there is no run to resume in {quoted(self.request.out or RUNS)}")
        raise CaffeError(
            "give a net or solver file to train", help="or a bundled model: minicaffe train lenet"
        )

    def train(self) -> None:
        with log.held() as backlog:
            for note in self.plan.notes:
                say(note)
            solving.choose_devices(self.plan.solver, self.hardware, precision="tf32")
            if choice.rank:
                self._follow()
                return
            folder, solver = self._set_up()
        self.stack.enter_context(log.copied_to(folder.file("train.log"), backlog))
        latest = watchers.Latest()
        keeper = best.Best(folder, solver, self.watched) if self.watched else None
        if not keeper:
            folder.save_best(None)
        began, first = time.monotonic(), solver.iter
        with ExitStack() as watching:
            self._announce(folder, solver)
            for watcher in (latest, *filter(None, [keeper]), *self._watchers(folder, solver)):
                solver.observers.append(watching.enter_context(closing(watcher)))
            try:
                solving.solve(solver, self.request.sigint, self.request.sighup, test_at_end=True)
            except CaffeError as error:
                log.logger.error("%s", error, extra=log.FILE_ONLY)  # the command prints it in its own way
                raise
        work = f"{solver.iter - first:,} iterations in {_duration(began)}"
        self._conclude(folder, solver, latest, keeper, work)

    def _follow(self) -> None:
        """The part of a rank other than 0, which writes nothing."""
        state = self._state(self._prefix(self.earlier or RunFolder(self.request.out or RUNS)))
        solver = solving.build(self.plan.solver, self.plan.net, state)
        solving.solve(solver, self.request.sigint, self.request.sighup)

    def _set_up(self) -> tuple[RunFolder, Solver]:
        """Nothing is written until the solver stands, so that a mistake leaves no trace and harms no run."""
        plan, earlier, out = self.plan, self.earlier, self.request.out
        if self.options.tensorboard:
            watchers.summary_writer()
        folder = earlier or (RunFolder(out) if out else RunFolder.fresh(plan.name))
        try:
            prefix = plan.solver.message.snapshot_prefix = self._prefix(folder)
            if folder.path.is_dir():
                self.stack.callback(folder.lock().release)
            state = self._state(prefix)
            solver = solving.build(plan.solver, plan.net, state)
            self.watched = best.watched_output(solver)
            if not state:
                _check_pictures(solver)
            saving = snapshots.Snapshots(prefix)
            self.stack.callback(saving.unlock)
            saving.prepare()
            self.stack.callback(folder.lock().release)  # if it is new, it is made only now
        except BaseException:
            if not (earlier or out):
                self.stack.close()
                with suppress(OSError):
                    folder.path.rmdir()
                    RUNS.rmdir()
            raise
        options = dataclasses.replace(self.options, seed=plan.solver.message.random_seed)
        if not earlier:
            options.snapshot = str(Path(state).absolute()) if state else None
            if aside := folder.begin(self.file, prefix):
                log.logger.warning(f"Moved the earlier run in {folder.path} to {aside}")
        outputs.write_files(folder, plan, solver)
        folder.save_record(options, prefix, self.hardware.precision)
        return folder, solver

    def _prefix(self, folder: RunFolder) -> str:
        """A solver's own snapshot_prefix holds, for the scripts that rely on it, unless --out is given."""
        solver = self.plan.solver
        own = snapshots.prefix_of(solver) if solver.message.snapshot_prefix else None
        if self.earlier:
            if own and os.path.isabs(folder.record.snapshot_prefix) and snapshots.newest(own):
                folder.record.snapshot_prefix = os.path.abspath(own)  # the whole project may have moved
            return folder.snapshot_prefix
        if own and not self.request.out:
            return own
        return str(folder.path / os.path.basename(own or self.plan.name))

    def _state(self, prefix: str) -> str | Path | None:
        if self.request.options.snapshot or not self.request.resume:
            return self.request.options.snapshot
        if self.earlier:
            state = self.earlier.newest_state() or self.options.snapshot
            if not state:
                say(f"The run in {self.earlier.path} had saved nothing yet, so it starts again.")
            return state
        if state := snapshots.newest(prefix):  # as `caffe train` leaves them
            return state
        message = f"there is no earlier run of {quoted(self.file)} to resume"
        raise MissingData(message, help="give the run's folder, or leave out --resume to start one")

    def _announce(self, folder: RunFolder, solver: Solver) -> None:
        param, batch_size = solver.param, nets.intake(solver.net.graph)[0]
        if self.request.resume and solver.iter >= param.max_iter:
            say(f"The run had already finished, at iteration {solver.iter:,}. --iterations takes it further.")
            return
        say(
            f"Training {self.plan.name} to iteration {param.max_iter:,} in batches of {batch_size}, "
            f"by {param.type} at rate {param.base_lr:g} ({param.lr_policy}), in {folder.path}"
        )

    def _watchers(self, folder: RunFolder, solver: Solver) -> Iterator[watchers.Watcher]:
        yield watchers.MetricsFile(folder.file("metrics.csv"), solver)
        if self.options.tensorboard:
            yield watchers.TensorBoard(folder.path, solver)
        if not solver.param.HasField("snapshot") and solver.param.snapshot_after_train:
            yield watchers.Autosave()
        if terminal.is_watched():
            yield terminal.ProgressBar(solver.iter, solver.param.max_iter)

    def _conclude(
        self, folder: RunFolder, solver: Solver, latest: watchers.Latest, keeper: best.Best | None, work: str
    ) -> None:
        if not solver.stopped_early:
            log.logger.info("Optimization Done.")
        say(f"Ran {work}. The log, metrics, deploy net, and the solver and net that ran are in {folder.path}")
        if solver.last_snapshot:
            say(f"Weights: {solver.last_snapshot[0]}")
        if keeper and keeper.out_of_patience:
            say(f"Stopped early, since {solver.param.patience} tests in a row were no better.")
        elif solver.stopped_early:
            say(f"Stopped at iteration {solver.iter}. To go on: {self._resume_command(folder)}")
        elif latest.tested_at == solver.iter:
            scores = {name: value for name, value in latest.values.items() if name.startswith("test")}
            name = terminal.accuracy_among(scores) or next(reversed(scores), None)
            if name:
                say(f"Final {name}: {scores[name]:.4g}")
        if keeper and (record := keeper.record).weights:
            where = f"at iteration {record.iteration:,}, kept as {folder.path / record.weights}"
            say(f"Best test {record.output}: {record.score:.4g}, {where}")

    def _resume_command(self, folder: RunFolder) -> str:
        return command_lines.join(
            ["minicaffe", "train", "--resume", str(folder.path), *self.request.hardware.flags()]
        )


def _check_pictures(solver: Solver) -> None:
    """Now, and not hours into the run."""
    layers = (node.layer for net in (solver.net, *solver.test_nets) for node in net.graph.nodes)
    feeds = [layer for layer in layers if isinstance(layer, Feed) and isinstance(layer.dataset, ImageFiles)]
    if count := sum(len(feed.numbers) for feed in feeds):
        say(f"Checking that the {count:,} images can be read.")
    faults = [fault for feed in feeds for fault in feed.unreadable()]
    if len(faults) == 1:
        raise faults[0]
    if faults:
        lines = [f"  {fault.message}" for fault in faults[:20]] + ["  ..."] * (len(faults) > 20)
        raise CaffeError(
            "\n".join([f"{len(faults):,} images cannot be read:", *lines]), help="mend or remove them"
        )


def _duration(since: float) -> str:
    seconds = time.monotonic() - since
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
