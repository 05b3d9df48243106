"""Report all that is wrong or suspect in a net or a solver.

example:
  minicaffe check models/lenet/net.prototxt

It needs no data or weights, and runs no Python layer. A net is checked in each of its phases, and a solver
with the nets that it names. The exit status is 0 if there is no error, whatever the warnings.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from minicaffe.cli._states import add_state_arguments, chosen_states
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats import hints, prototxt
from minicaffe.formats.forks import Unknown
from minicaffe.inspection.check import Findings, check_nets, check_solver
from minicaffe.layers.registry import layer_type_list
from minicaffe.proto.caffe_pb2 import NetParameter
from minicaffe.training.models import file_meant
from minicaffe.training.nets import fragment_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a net, a solver, or a run's folder")
    add_state_arguments(parser, "both; a solver chooses its nets' states itself")


def run(args: argparse.Namespace) -> int:
    return max([_report(path, _check(path, args)) for path in args.files])


def _check(path: str, args: argparse.Namespace) -> Findings:
    faults: list[CaffeError] = []
    try:
        document = prototxt.read(file_meant(Path(path)), faults)
    except CaffeError as error:
        return Findings(errors=[*faults, error])
    findings = Findings(warnings=list(hints.notes(document)))
    if isinstance(document.message, NetParameter):
        # A layer that has lost a field is left unbuilt, or it and those above it could be blamed wrongly.
        damaged = {fault.layer for fault in faults}
        for spec in document.message.layer:
            if spec.name in damaged and spec.type in layer_type_list():
                spec.ClearField("type")
        check_nets(chosen_states(document, args), findings)
        findings.errors = [
            error
            for error in findings.errors
            if isinstance(error, Unknown) or error.layer not in damaged - {None}
        ]
        if (first := fragment_input(document.message.layer)) is not None:
            for fault in findings.errors:
                if f"bottom {quoted(first)}" in fault.message:
                    fault.help = "add an Input or data layer that makes it, or let minicaffe train feed it"
    else:
        check_solver(document, findings)
    findings.errors += faults
    return findings


def _report(path: str, findings: Findings) -> int:
    alike = _grouped(findings.warnings, lambda _: True)
    errors = _grouped(findings.errors, lambda error: isinstance(error, Unknown))
    for severity, groups in ("warning", alike), ("error", errors):
        for first, *others in groups:
            print(first.render(severity), file=sys.stderr)
            if names := list(
                dict.fromkeys(other.layer for other in others if other.layer not in (None, first.layer))
            ):
                more = f" and {len(names) - 8} more" if len(names) > 8 else ""
                print(printable(f"  also: {', '.join(map(str, names[:8]))}{more}"), file=sys.stderr)

    for state, graph in findings.graphs:
        shapes = ((name, graph.shapes[name]) for name in graph.outputs)
        outputs = ", ".join(f"{name} ({'unknown' if s is None else shape_text(s)})" for name, s in shapes)
        layers = sum(node.origin is not None for node in graph.nodes)
        faults = f", {_counted(len(graph.errors), 'error')}" if graph.errors else ""
        print(printable(f"{state}: {_counted(layers, 'layer')}{faults}; outputs: {outputs or 'none'}"))
    if not findings.graphs and not errors:
        print("The solver's nets are absent, so they were not checked.")
    verdict = _counted(len(errors), "error") if errors else "OK"
    print(f"{printable(path)}: {verdict}" + f", {_counted(len(alike), 'warning')}" * bool(alike), flush=True)
    return int(bool(errors))


def _grouped(problems: Iterable[CaffeError], merges: Callable[[CaffeError], bool]) -> list[list[CaffeError]]:
    """Those that `merges` allows go with the others of the same message."""
    groups: dict[object, list[CaffeError]] = {}
    for problem in _distinct(problems):
        groups.setdefault(problem.message if merges(problem) else id(problem), []).append(problem)
    return list(groups.values())


def _distinct(problems: Iterable[CaffeError]) -> list[CaffeError]:
    """Without those that several states have in common, in the order of the file."""
    unique = {str(problem): problem for problem in problems}.values()
    return sorted(
        unique, key=lambda problem: (problem.position.file, problem.position.line) if problem.position else ()
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
