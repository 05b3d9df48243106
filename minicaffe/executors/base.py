"""What the engine asks of an executor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from minicaffe.backends.ops import Array, Ops
from minicaffe.program.interpreter import Arrays
from minicaffe.program.ir import Address, Program, Value
from minicaffe.program.lower import Trace


class Executable(ABC):
    """A program that is ready to run. It copies some inputs, and reads the pinned ones where they lie."""

    def __init__(self, program: Program, copied: Sequence[Value], pinned: Sequence[Value]) -> None:
        self.program, self.copied, self.pinned = program, copied, pinned
        self.held_bytes = 0  # what it keeps between runs, to be quick
        self.pinned_will_stay = False  # whether the coming run's are known to serve for later ones too

    @abstractmethod
    def stage(self, copied: Sequence[Array], stamps: Sequence[int], pinned: Sequence[Array]) -> Arrays:
        """Take the inputs, and give the copies. An array whose stamp is as last time has not changed."""

    @abstractmethod
    def run(self, arrays: Arrays) -> None:
        """Add the outputs to what `stage` gave. All of them may be written over by the next `stage`."""

    def can_replay(self, arrays: Arrays) -> bool:
        """Whether `run` may have again what `stage` gave, and will put its outputs in the same memory."""
        return False

    def restage(self, index: int, array: Array, stamp: int) -> bool:
        """Before such a run, take one input anew, unless it is laid out otherwise than the last."""
        return False

    def release(self) -> None:  # noqa: B027
        """Let go of what it keeps between runs."""


class Transaction(ABC):
    """A program that writes in place, and does all of that or none, whenever it is interrupted."""

    def __init__(self, program: Program) -> None:
        self.program, self.inputs = program, program.inputs

    @abstractmethod
    def prepare(self, inputs: Sequence[Array]) -> None:
        """Do all that can fail."""

    @property
    def can_repeat(self) -> bool:
        """Whether `prepare_again` may stand for `prepare` with the same arrays. The outputs stay too."""
        return False

    def prepare_again(self) -> None:
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None: ...

    @property
    @abstractmethod
    def outputs(self) -> Arrays | None:
        """None from `prepare` until the commit has happened."""


class Executor(ABC):
    """Runs one net's programs on one back end. If it `is_plain`, then op by op, as they were traced."""

    def __init__(self, ops: Ops, is_plain: bool) -> None:
        self.ops, self.is_plain = ops, is_plain

    def specialize(self, trace: Trace, is_test: bool) -> Trace:
        """Give a new trace the rewrites and the types that suit the back end."""
        return trace

    def optimize(self, program: Program, gradients: Collection[Value] = ()) -> Program:
        """The passes that suit the back end. The `gradients` go to parameters' diffs and nowhere else."""
        return program

    @abstractmethod
    def evaluate(self, program: Program, arrays: Arrays) -> Arrays:
        """Run a program once, into memory that nothing else will use."""

    @abstractmethod
    def compile(
        self, program: Program, copied: Sequence[Value], pinned: Sequence[Value], steady: Collection[Value]
    ) -> Executable:
        """The `steady` inputs will not change, so anything may be derived from them and kept."""

    @abstractmethod
    def transaction(self, program: Program) -> Transaction: ...

    def prepare(self, program: Program, params: Mapping[Address, Array]) -> Arrays:
        """The outputs of a program on parameters alone."""
        inputs = {value: params[value.address] for value in program.inputs if value.address}
        return self.evaluate(program, inputs) if program.ops else inputs

    def note_versions(self, versions: Mapping[Address, int]) -> None:  # noqa: B027
        """Forget what was prepared from other versions of these parameters."""
