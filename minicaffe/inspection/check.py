"""Finding all that is wrong or suspect in a net or a solver, with no data or weights at hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from minicaffe.engine.report import check_memory
from minicaffe.errors import CaffeError, FieldPath, MissingData, quoted, shape_text
from minicaffe.formats.document import Document
from minicaffe.formats.forks import Unknown
from minicaffe.formats.paths import resolve
from minicaffe.graph import Graph
from minicaffe.graph.params import lacks_filler, starts_as_intended, zero_weights_warning
from minicaffe.inspection.states import describe
from minicaffe.layers.batch_norm import BatchNorm
from minicaffe.layers.registry import variants_of
from minicaffe.proto.caffe_pb2 import TRAIN, NetParameter
from minicaffe.solver import settings
from minicaffe.solver.settings import NetChoice


@dataclass
class Findings:
    """It can run if there are no `errors`. Files that are absent give only `warnings`."""

    graphs: list[tuple[str, Graph]] = field(default_factory=list)  # each with its state in words
    errors: list[CaffeError] = field(default_factory=list)
    warnings: list[CaffeError] = field(default_factory=list)

    def add(self, problem: CaffeError) -> None:
        (self.warnings if isinstance(problem, MissingData) else self.errors).append(problem)


def check_nets(choices: Iterable[NetChoice], findings: Findings, pretrained: bool = False) -> None:
    for choice in choices:
        graph = Graph(*choice, static=True)
        if graph.errors and not graph.fork and (valid := _valid_in_forks(choice, graph)):
            names = " or ".join(str(each.fork) for each in valid)
            first = graph.errors[0]
            message = f"the net is valid only as a fork reads it; otherwise {first.message}"
            cure = f"run it with --fork {names}, or minicaffe.set_fork"
            findings.warnings.append(
                CaffeError(message, help=cure, position=first.position, layer=first.layer)
            )
            graph = valid[0]
        findings.graphs.append((describe(choice), graph))
        findings.errors += graph.errors
        findings.warnings += graph.warnings
        if graph.phase == TRAIN and graph.has_loss and not pretrained:
            findings.warnings += _bad_starts(graph)
        if not graph.nodes:
            findings.add(choice.document.error("the net has no layers"))
        elif None not in graph.shapes.values():
            try:
                check_memory(graph, 4)
            except CaffeError as error:
                findings.warnings.append(error)  # it may be meant for another machine


def _valid_in_forks(choice: NetChoice, failed: Graph) -> list[Graph]:
    """The net as each fork builds it that has its own meaning for one of the layers, if that mends it."""
    if any(isinstance(error, Unknown) for error in failed.errors):
        return []
    forks = (
        each.forks[0] for node in failed.nodes for each in variants_of(node.type) if each.possible(node.spec)
    )
    graphs = (Graph(*choice, static=True, fork=fork) for fork in dict.fromkeys(forks))
    return [graph for graph in graphs if not graph.errors]


def _bad_starts(graph: Graph) -> Iterable[CaffeError]:
    """What goes wrong in training unless weights are loaded first."""
    for node in graph.nodes:
        if lacks_filler(node):
            yield graph.blame(node, zero_weights_warning())
        if isinstance(node.layer, BatchNorm) and node.layer.frozen and not node.spec.blobs:
            yield graph.blame(node, node.layer.never_gathered())


def check_solver(solver: Document, findings: Findings) -> None:
    findings.errors += [*settings.problems(solver), *settings.policy_problems(solver)]
    findings.warnings += settings.warnings(solver)
    for index, listed in enumerate(solver.message.weights):
        for path in filter(None, map(str.strip, listed.split(","))):
            try:
                resolve(path, solver.folder)
            except MissingData as error:
                findings.warnings.append(solver.error(error.message, "weights", index, help=error.help))
    if not any(map(solver.message.HasField, settings.TRAIN_NET_FIELDS)):
        return
    unread = Document(NetParameter())

    def read(document: Document, path: FieldPath) -> Document:
        try:
            return settings.named_net(document, path)
        except CaffeError as error:
            findings.add(error)
            return unread

    choices = settings.nets(solver, read=read)
    check_nets((c for c in choices if c.document is not unread), findings, bool(solver.message.weights))
    if choices[0].document is not unread:
        graphs = [graph for _, graph in findings.graphs]
        findings.errors += _unshareable(graphs)
        if not solver.message.weights:
            findings.warnings += _never_trained(graphs)


def _never_trained(graphs: Sequence[Graph]) -> Iterable[CaffeError]:
    trained = {node.name for node in graphs[0].nodes}
    for graph in graphs[1:]:
        for node in graph.nodes:
            if node.params and node.name not in trained and not starts_as_intended(node):
                message = "the train net has no layer of this name, so the test net has no weights for it"
                yield graph.blame(node, CaffeError(message, help="give it the same name in both"))


def _unshareable(graphs: Sequence[Graph]) -> Iterable[CaffeError]:
    """A test net takes its blobs from the train net's layers of the same names."""
    trained = {node.name: node for node in reversed(graphs[0].nodes) if node.params}
    for graph in graphs[1:]:
        tested = {node.name: node for node in reversed(graph.nodes) if node.params}
        for name in filter(trained.__contains__, reversed(tested)):
            here, there = (
                " and ".join(shape_text(p.shape) for p in nodes[name].params) for nodes in (tested, trained)
            )
            if here != there:
                message = f"its blobs are {here} in the test net, but {there} in the train net"
                cure = f"give {quoted(name)} the same settings and input size in both"
                yield graph.blame(tested[name], CaffeError(message, help=cure))
