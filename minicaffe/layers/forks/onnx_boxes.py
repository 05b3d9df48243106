"""The arithmetic of boxes.py as ONNX nodes."""

from __future__ import annotations

from minicaffe.layers.exporting import END, Builder, Value


def grid(b: Builder, cells: Value) -> Value:
    """The (x, y) of each cell of a feature map, row by row."""
    size = cells.shape(2)
    rows, columns = (b.count_to(length) for length in size.split(0, 2))
    planes = (line.op("Expand", size).reshape(-1, 1) for line in (columns, rows.unsqueeze(1)))
    return b.concat(list(planes), 1)


def moved(b: Builder, boxes: Value, deltas: Value, inclusive: int) -> Value:
    (low, high), (shift, growth) = boxes.split(-1, 2), deltas.split(-1, 2)
    size = high - low + float(inclusive)
    centre, half = low + size * 0.5 + shift * size, growth.op("Exp") * size * 0.5
    return b.concat([centre - half, centre + half], -1)


def best(b: Builder, scores: Value, limit: int) -> list[Value]:
    """The `limit` highest of each row, or all if it is negative, and their places."""
    return b.ops("TopK", 2, scores, scores.shape(-1).op("Min", END if limit < 0 else limit), axis=-1)


def suppress(b: Builder, boxes: Value, scores: Value, inclusive: int, *limits: float) -> Value:
    """The (row, place) of each survivor. `limits` are the most to keep, the overlap, and the least score."""
    low, high = boxes.split(-1, 2)
    # ONNX would turn a box with crossed corners round. Caffe's forks give it no area.
    spans = b.concat([low, (high + float(inclusive)).op("Max", low)], -1)
    return b.op("NonMaxSuppression", spans, scores.unsqueeze(1), *([limit] for limit in limits)).take(
        [0, 2], 1
    )


def or_no_detections(b: Builder, rows: Value, images: Value) -> Value:
    """A detector's top."""
    blanks = b.concat([b.count_to(images).unsqueeze(1), b.full(-1.0, images, 6)], 1)
    blanks = blanks.op("Slice", [0], b.where(rows.shape(0, 1) > 0, 0, images))
    return b.concat([rows, blanks], 0).unsqueeze(0, 1)
