"""How a net does on each class: what `minicaffe test` reports besides the means of the outputs."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from minicaffe.errors import printable
from minicaffe.graph import Node
from minicaffe.layers.data import preprocessing_of
from minicaffe.layers.feed import Feed
from minicaffe.layers.forks.detection_evaluate import average_precisions
from minicaffe.net import Net
from minicaffe.training.completion import BY_CLASS
from minicaffe.training.detection import AP_VERSION

MISTAKES = 32  # that are kept
MOST_IN_MATRIX = 256  # classes


class Mistake(NamedTuple):
    confidence: float  # the probability that the wrong class got
    item: int  # counted in the order of the test
    truth: int
    predicted: int
    values: np.ndarray | None  # the net's input


def evaluator(net: Net, items: int | None, ap_version: str = AP_VERSION) -> Classification | Detection | None:
    """For a net that compares class scores or boxes with labels. Only the first `items` count, if given."""
    nodes = [node for node in net.graph.nodes if len(node.bottoms) > 1]
    for node in (node for node in nodes if node.type == "DetectionEvaluate"):
        return Detection(net, node, ap_version)
    judges = [x for x in nodes if x.type == "Accuracy"] or [x for x in nodes if x.type in BY_CLASS]
    return Classification(net, judges[-1], items) if judges else None


class Classification:
    """As in the Accuracy layer, a tie for the best score is a mistake."""

    def __init__(self, net: Net, judge: Node, items: int | None) -> None:
        self.net, self.judge, self.items, self.seen = net, judge, items, 0
        spec, shape = judge.spec, judge.bottom_shapes[0]
        self.axis = (spec.accuracy_param if judge.type == "Accuracy" else spec.softmax_param).axis % len(
            shape
        )
        ignoring = spec.accuracy_param if judge.type == "Accuracy" else spec.loss_param
        self.ignored = ignoring.ignore_label if ignoring.HasField("ignore_label") else None
        self.classes = shape[self.axis]
        self.is_dense = np.prod(shape) > shape[0] * self.classes
        maker = net.graph.nodes[judge.sources[0][0]]
        maker = net.graph.nodes[maker.sources[0][0]] if maker.type == "Split" else maker
        self.are_probabilities = maker.type == "Softmax"
        self.source = next(node for node in net.graph.nodes if not node.bottoms)
        named = list(self.source.spec.feed_param.class_name)
        self.names = [*named[: self.classes], *map(str, range(len(named), self.classes))]
        self.counts, self.predicted, self.right = np.zeros((3, self.classes), np.int64)
        self.among_five = 0
        self.confusion = np.zeros((self.classes,) * 2, np.int64) if self.classes <= MOST_IN_MATRIX else None
        self.mistakes: list[Mistake] = []

    def add(self) -> None:
        """Count the batch that the net has just run."""
        scores, labels = (np.array(self.net.blobs[name].data) for name in self.judge.bottoms[:2])
        size = len(scores) if self.axis else 1
        rows, labels = np.moveaxis(scores, self.axis, -1).reshape(-1, self.classes), labels.ravel()
        items = self.seen + np.arange(len(rows)) // max(len(rows) // max(size, 1), 1)
        kept = (labels != self.ignored) & (items < (self.items or np.inf))
        rows, truth, items = rows[kept], labels[kept].astype(np.int64), items[kept]
        places = np.arange(len(rows))
        own = rows[places, truth]
        rivals = (~(rows < own[:, None])).sum(1) - 1  # NaN is never beaten
        others = rows.copy()
        others[places, truth] = -np.inf
        predicted = np.where(rivals == 0, truth, others.argmax(1))
        self.among_five += int((rivals < 5).sum())
        for total, values in (
            (self.counts, truth),
            (self.predicted, predicted),
            (self.right, truth[rivals == 0]),
        ):
            total += np.bincount(values, minlength=self.classes)
        if self.confusion is not None:
            pairs = np.bincount(truth * self.classes + predicted, minlength=self.confusion.size)
            self.confusion += pairs.reshape(self.confusion.shape)
        if not self.is_dense:
            self._keep_worst(rows, items, truth, predicted)
        self.seen += size

    def _keep_worst(
        self, rows: np.ndarray, items: np.ndarray, truth: np.ndarray, predicted: np.ndarray
    ) -> None:
        inputs = self.net.blobs[self.source.tops[0]].data
        for place in np.flatnonzero(truth != predicted):
            row, index = rows[place].astype(float), items[place] - self.seen
            if not self.are_probabilities:
                row = np.exp(row - row.max())
            confidence = float(np.nan_to_num(row[predicted[place]] / row.sum()))
            values = np.array(inputs[index]) if index < len(inputs) else None
            self.mistakes.append(
                Mistake(confidence, int(items[place]), int(truth[place]), int(predicted[place]), values)
            )
        self.mistakes = heapq.nlargest(MISTAKES, self.mistakes, key=lambda mistake: mistake.confidence)

    def name_of(self, item: int) -> str:
        layer = self.source.layer
        return layer.item_name(item) if isinstance(layer, Feed) else str(item)

    def record(self) -> dict[str, Any]:
        """A ratio whose divisor is 0 is None."""
        total, unions = int(self.counts.sum()), self.counts + self.predicted - self.right
        classes = [
            {
                "name": name,
                "precision": _ratio(right, predicted),
                "recall": _ratio(right, count),
                "count": count,
            }
            | ({"iou": _ratio(right, count + predicted - right)} if self.is_dense else {})
            for name, right, predicted, count in zip(
                self.names, self.right.tolist(), self.predicted.tolist(), self.counts.tolist()
            )
        ]
        record: dict[str, Any] = {"accuracy": _ratio(int(self.right.sum()), total)}
        if self.classes > 5:
            record["top5"] = _ratio(self.among_five, total)
        record["mean_recall"] = _mean(self.right, self.counts)
        if self.is_dense:
            record["mean_iou"] = _mean(self.right, unions)
        record |= {"count": total, "classes": classes}
        if self.confusion is not None:
            record["confusion"] = self.confusion.tolist()
        if not self.is_dense:
            record["mistakes"] = [
                {
                    "item": self.name_of(x.item),
                    "truth": self.names[x.truth],
                    "predicted": self.names[x.predicted],
                }
                | {"confidence": x.confidence}
                for x in self.mistakes
            ]
        return record

    def table(self) -> list[str]:
        record = self.record()
        shown = [row for row in record["classes"] if row["count"] or row["precision"] is not None]
        titles = {"precision": "precision", "recall": "recall"} | ({"iou": "IoU"} if self.is_dense else {})
        width = max(11, *(cell_len(printable(row["name"])) for row in record["classes"]))
        lines = ["class".ljust(width) + "".join(f"{title:>11}" for title in (*titles.values(), "count"))]
        for row in shown:
            ratios = "".join(f"{_text(row[key]):>11}" for key in titles)
            lines.append(f"{set_cell_size(printable(row['name']), width)}{ratios}{row['count']:>11,}")
        totals = {
            "accuracy": "accuracy",
            "top5": "top-5",
            "mean_recall": "mean recall",
            "mean_iou": "mean IoU",
        }
        lines.append("")
        return lines + [
            f"{title:<{width}}{_text(record[key]):>11}" for key, title in totals.items() if key in record
        ]


class Detection:
    """Unlike the solver's mean, `mAP` leaves out the classes that have no box in the test set."""

    def __init__(self, net: Net, judge: Node, ap_version: str) -> None:
        self.net, self.judge, self.ap_version, self.tops = net, judge, ap_version, list[np.ndarray]()
        self.names = preprocessing_of((node.layer for node in net.graph.nodes), next(iter(net.blobs))).classes

    def add(self) -> None:
        self.tops.append(np.array(self.net.blobs[self.judge.tops[0]].data).reshape(-1, 5))

    def record(self) -> dict[str, Any]:
        totals = np.concatenate([top[top[:, 0] == -1] for top in self.tops])
        classes: list[dict[str, Any]] = []
        for label, value in average_precisions(self.tops, self.ap_version).items():
            count = int(totals[totals[:, 1] == label, 2].sum())
            name = self.names[label] if label < len(self.names) else str(label)
            classes.append({"name": name, "AP": value if count else None, "count": count})
        values = [row["AP"] for row in classes if row["count"]]
        return {"mAP": sum(values) / len(values) if values else None, "classes": classes}

    def table(self) -> list[str]:
        record = self.record()
        width = max(11, *(cell_len(printable(row["name"])) for row in record["classes"]))
        lines = [
            f"{set_cell_size(printable(row['name']), width)}{_text(row['AP']):>11}{row['count']:>11,}"
            for row in record["classes"]
        ]
        return [
            f"{'class':<{width}}{'AP':>11}{'count':>11}",
            *lines,
            "",
            f"{'mAP':<{width}}{_text(record['mAP']):>11}",
        ]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _mean(parts: np.ndarray, wholes: np.ndarray) -> float | None:
    return float(np.mean(parts[wholes > 0] / wholes[wholes > 0])) if wholes.any() else None


def _text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.4f}"
