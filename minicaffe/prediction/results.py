"""What a prediction gives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Guess(NamedTuple):
    number: int  # of the class
    label: str | None
    score: float
    spread: float | None = None  # over the dropout masks
    box: tuple[float, ...] | None = None  # left, top, right and bottom, as shares of the width and height


@dataclass
class Prediction:
    """Each blob's values, with one row for each input; a list of rows where they differ in shape.

    A detector's rows are each input's detections: class, score, left, top, right, bottom.
    """

    names: list[str]
    outputs: dict[str, Any]
    spreads: dict[str, Any]  # with `mc_dropout`: standard deviations, and `outputs` are means
    scores: str | None = None  # the blob of class scores
    detections: str | None = None  # the blob of boxes
    labels: Sequence[str] = ()

    def top(self, k: int = 5) -> list[list[Guess]]:
        """Each input's `k` likeliest classes, if the net gives class scores."""
        if self.scores is None:
            return [[] for _ in self.names]
        rows = np.reshape(self.outputs[self.scores], (len(self.names), -1))
        spreads = np.reshape(self.spreads[self.scores], rows.shape) if self.spreads else None
        rows = rows[:, : len(self.labels) or None]  # the net may have more outputs than its data had classes
        return [
            [
                Guess(c, self._label(c), float(rows[i, c]), None if spreads is None else float(spreads[i, c]))
                for c in best
            ]
            for i, best in enumerate(np.argsort(-rows, axis=1, kind="stable")[:, :k].tolist())
        ]

    def boxes(self, threshold: float = 0.5) -> list[list[Guess]]:
        """Each input's detections that score `threshold` or more, the best first."""
        if self.detections is None:
            return [[] for _ in self.names]
        return [
            [
                Guess(int(number), self._label(int(number)), score, box=tuple(box))
                for number, score, *box in sorted(rows.tolist(), key=lambda row: -row[1])
                if score >= threshold
            ]
            for rows in self.outputs[self.detections]
        ]

    def _label(self, number: int) -> str | None:
        return self.labels[number] if number < len(self.labels) else None


def join(parts: Iterable[Prediction]) -> Prediction:
    """The predictions of several batches, as one."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]

    def joined(blobs: list[dict[str, Any]], name: str) -> Any:
        rows = [row for each in blobs for row in each[name]]
        return np.stack(rows) if name != first.detections and len({row.shape for row in rows}) == 1 else rows

    first = parts[0]
    outputs = {name: joined([part.outputs for part in parts], name) for name in first.outputs}
    spreads = {name: joined([part.spreads for part in parts], name) for name in first.spreads}
    names = [name for part in parts for name in part.names]
    scores = first.scores if all(part.scores for part in parts) else None
    return Prediction(names, outputs, spreads, scores, first.detections, first.labels)
