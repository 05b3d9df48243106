"""Building a solver and running it under signals, as both `minicaffe train` and `caffe train` do."""

from __future__ import annotations

import contextlib
import copy
import signal
import threading
from collections.abc import Iterator

from minicaffe.backends.devices import Hardware
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import SolverParameter
from minicaffe.solver import Solver, settings
from minicaffe.training.terminal import say


def choose_devices(document: Document, hardware: Hardware, precision: str = "float32") -> None:
    param = document.message
    # The schema's default mode is GPU, but as in Caffe only a file that says so is taken to mean it.
    wants_gpu = param.HasField("solver_mode") and param.solver_mode == SolverParameter.GPU
    hardware.select(True, param.device_id if wants_gpu else None, precision)


def build(document: Document, net: Document | None, state: PathLike | None) -> Solver:
    """The solver, restored from `state` if there is one."""
    param = copy.deepcopy(document.message)
    if state:
        param.ClearField("weights")
    solver = Solver(document.moved(param, {}), net)
    if param.max_iter:
        for problem in settings.policy_problems(document):
            raise problem
    if state:
        say(f"Resuming from {state}")
        solver.restore(state)
    return solver


def solve(solver: Solver, sigint: str, sighup: str, test_at_end: bool = False) -> None:
    """Train to the end, or until a signal says stop. A run that is stopped is always saved."""
    with _handled(solver, sigint, sighup):
        logger.info("Starting Optimization")
        solver.solve()
        if solver.stopped_early and not solver.param.snapshot_after_train:
            solver.snapshot()
        if (
            test_at_end
            and solver.test_nets
            and not solver.stopped_early
            and solver.iter % solver.param.test_interval
        ):
            solver.test_all()


@contextlib.contextmanager
def _handled(solver: Solver, sigint: str, sighup: str) -> Iterator[None]:
    """Give SIGINT and SIGHUP these effects, and SIGTERM "stop". The solver acts when its step is done."""
    effects = {signal.SIGINT: sigint, signal.SIGTERM: "stop"}
    if hasattr(signal, "SIGHUP"):
        effects[signal.SIGHUP] = sighup
    if hasattr(signal, "SIGBREAK"):  # Ctrl-Break, by which one Windows program asks another to end
        effects[signal.SIGBREAK] = "stop"

    def handle(number: int, _: object) -> None:
        effect = effects[signal.Signals(number)]
        if effect == "snapshot":
            solver.request_snapshot()
        elif effect == "stop":
            solver.request_stop()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in effects:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
