"""SSD's label blob: 1 x 1 x B x 8, with rows of (image, class, instance, x0, y0, x1, y1, difficult)."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.layers.base import Layer
from minicaffe.layers.checks import wrong_shape

IMAGE, CLASS, CORNERS, DIFFICULT = 0, 1, slice(3, 7), 7


def need_rows(layer: Layer, index: int, shape: Shape, width: int, maker: str) -> None:
    if shape[:2] != (1, 1) or shape[3:] != (width,):
        raise wrong_shape(layer, index, shape, f"be 1 x 1 x rows x {width}, as {maker} gives it")


def true_boxes(layer: Layer, labels: np.ndarray, background: int, classes: float) -> np.ndarray:
    """The rows that stand for objects."""
    rows = labels.reshape(-1, 8)
    rows = rows[rows[:, IMAGE] != -1]
    if (rows[:, CLASS] == background).any():
        message = f"the data has a box of class {background}, which is the background"
        raise layer.error("bottom", message, "number the classes from 1, or change background_label_id")
    if len(strays := rows[~((rows[:, CLASS] >= 0) & (rows[:, CLASS] < classes)), CLASS]):
        message = f"the data has a box of class {strays[0]:g}, but num_classes is {classes}"
        raise layer.error("bottom", message, "num_classes counts the background too")
    return rows
