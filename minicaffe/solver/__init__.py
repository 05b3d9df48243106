"""Training: one loop, six update rules, and the rate policies."""

from __future__ import annotations

from minicaffe.formats.document import Document
from minicaffe.formats.paths import AnyPath
from minicaffe.solver.solver import Solver


def get_solver(solver_file: AnyPath | Document) -> Solver:
    """The solver of the type that the file names."""
    document = Solver.read(solver_file)
    classes = {cls.fixed_type: cls for cls in Solver.__subclasses__() if cls.__module__ == __name__}
    return classes.get(document.message.type, Solver)(document)


class SGDSolver(Solver):
    fixed_type = "SGD"


class NesterovSolver(Solver):
    fixed_type = "Nesterov"


class AdaGradSolver(Solver):
    fixed_type = "AdaGrad"


class RMSPropSolver(Solver):
    fixed_type = "RMSProp"


class AdaDeltaSolver(Solver):
    fixed_type = "AdaDelta"


class AdamSolver(Solver):
    fixed_type = "Adam"
