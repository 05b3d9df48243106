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
    """Stochastic gradient descent with momentum."""

    fixed_type = "SGD"


class NesterovSolver(Solver):
    """Nesterov's accelerated gradient."""

    fixed_type = "Nesterov"


class AdaGradSolver(Solver):
    """Divides each gradient by the root of the sum of its squares so far."""

    fixed_type = "AdaGrad"


class RMSPropSolver(Solver):
    """Divides each gradient by the root of a moving mean of its squares."""

    fixed_type = "RMSProp"


class AdaDeltaSolver(Solver):
    """Scales each gradient by the ratio of the moving magnitudes of updates and of gradients."""

    fixed_type = "AdaDelta"


class AdamSolver(Solver):
    """Steps by a moving mean of the gradients, over the root of a moving mean of their squares."""

    fixed_type = "Adam"
