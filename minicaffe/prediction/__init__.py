"""Running a trained net on images and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minicaffe.formats.paths import PathLike
from minicaffe.prediction.inputs import Input
from minicaffe.prediction.predictor import Predictor
from minicaffe.prediction.results import Prediction

__all__ = ["Prediction", "Predictor", "predict"]


def predict(
    model: PathLike, inputs: Input | Sequence[Input], weights: PathLike | None = None, **options: Any
) -> Prediction:
    """Run a training run's folder, or a net with its `weights`, on images, folders, `.npy` files or arrays.

    The options are those of `Predictor`, which loads a model once for many calls.
    """
    return Predictor(model, weights, **options)(inputs)
