"""The phases, levels and stages that a net's file is meant to be used in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

from minicaffe.formats.document import Document
from minicaffe.graph.wiring import is_included
from minicaffe.layers.registry import known_class
from minicaffe.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetState, Phase
from minicaffe.solver.settings import NetChoice

MOST_TRIED = 256  # states for each phase


def states_of(
    net: Document, phase: int | None = None, level: int | None = None, stages: Sequence[str] | None = None
) -> list[NetChoice]:
    """States that between them use all the layers that can be used. What is given is not varied.

    A phase in which no layer brings data in is left out, as TEST is from a net that is only for training.
    """
    options = [
        _Option.of(choice)
        for tried in (_phases_of(net) if phase is None else (phase,))
        for choice in islice(_candidates(net, tried, level, stages), MOST_TRIED)
    ]
    options = sorted(
        [option for option in options if option.fed] or options, key=lambda option: option.faults
    )
    chosen, covered = [], dict[int, set[int]]()
    for choice, used, faults, _ in options:
        # A state with loose ends is a mistake, unless it is the best for its phase or for some layer.
        seen = set[int]().union(*covered.values()) if faults else covered.get(choice.phase, set())
        if choice.phase not in covered or used - seen:
            covered.setdefault(choice.phase, set()).update(used)
            chosen.append(choice)
    return sorted(chosen, key=lambda choice: choice.phase)


def _phases_of(net: Document) -> tuple[int, ...]:
    """A deploy net has only TEST: it is fed by its caller, has no loss, and no rule of it names TRAIN."""
    for spec in net.message.layer:
        trains = any(
            rule.HasField("phase") and rule.phase == TRAIN for rule in (*spec.include, *spec.exclude)
        )
        if (
            trains
            or spec.loss_weight
            or known_class(spec.type).is_loss
            or not (spec.bottom or spec.type == "Input")
        ):
            return TRAIN, TEST
    return (TEST,)


class _Option(NamedTuple):
    choice: NetChoice
    used: set[int]
    faults: int
    fed: bool

    @staticmethod
    def of(choice: NetChoice) -> _Option:
        net = choice.document.message
        state = NetState(
            phase=Phase.Name(choice.phase), level=choice.level, stage=[*net.state.stage, *choice.stages]
        )
        used = {index: spec for index, spec in enumerate(net.layer) if is_included(spec, state)}
        return _Option(
            choice, set(used), _loose_ends(used.values()), any(not s.bottom for s in used.values())
        )


def _candidates(
    net: Document, phase: int, level: int | None, stages: Sequence[str] | None
) -> Iterator[NetChoice]:
    """The plainest first."""
    rules = [rule for spec in net.message.layer for rule in (*spec.include, *spec.exclude)]
    levels = dict.fromkeys([0, *(bound for rule in rules for bound in (rule.min_level, rule.max_level))])
    names = dict.fromkeys(name for rule in rules for name in (*rule.stage, *rule.not_stage))
    subsets = chain.from_iterable(combinations(names, count) for count in range(len(names) + 1))
    for subset in subsets if stages is None else [tuple(stages)]:
        for number in levels if level is None else [level]:
            yield NetChoice(net, phase, number, list(subset))


def _loose_ends(layers: Iterable[LayerParameter]) -> int:
    """How many bottoms nothing makes, and how many tops are made twice."""
    made, count = set[str](), 0
    for spec in layers:
        count += len(set(spec.bottom) - made) + len(made.intersection(spec.top).difference(spec.bottom))
        made.update(spec.top, spec.bottom)
    return count


def describe(choice: NetChoice) -> str:
    """Such as "TEST, stage val"."""
    level = [f"level {choice.level}"] if choice.level else []
    return ", ".join([Phase.Name(choice.phase), *level, *(f"stage {name}" for name in choice.stages)])
