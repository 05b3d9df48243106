"""Turning what the user names into batches for the net."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.prefetch import parallel_map
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.tables import read_npy
from minicaffe.errors import CaffeError, MissingData, quoted
from minicaffe.formats.paths import AnyPath

Input = AnyPath | np.ndarray


class Batch(NamedTuple):
    names: list[str]
    values: np.ndarray


def expand(inputs: Input | Sequence[Input]) -> list[Path | np.ndarray]:
    """Folders replaced by their images. A missing file is refused before any work is done."""
    found: list[Path | np.ndarray] = []
    for each in inputs if isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes) else [inputs]:
        if isinstance(each, np.ndarray):
            found.append(each)
        elif (path := Path(os.fsdecode(each))).is_dir():
            if not (files := images.images_under(path)):
                raise CaffeError(f"there are no images in the folder {quoted(path)}")
            found += map(Path, files)
        elif path.exists():
            found.append(path)
        else:
            raise MissingData(f"cannot find the input {quoted(path)}")
    if not found:
        raise CaffeError("there are no inputs", help="give images, folders of them, or .npy files")
    return found


def batches(
    inputs: list[Path | np.ndarray],
    steps: Preprocessing,
    declared: Shape,
    size: int,
    skip: Callable[[CaffeError], None] | None,
) -> Iterator[Batch]:
    """Batches of up to `size` items. An unreadable image goes to `skip`, if that is given."""
    if len(inputs) == 1 and isinstance(inputs[0], np.ndarray):  # it need not be taken apart and stacked again
        yield from _slices(inputs[0], steps, declared, size)
        return
    items = _items(inputs, steps, declared, size, skip)
    for _, alike in groupby(items, lambda item: item[1].shape):
        while group := list(islice(alike, size)):  # noqa: B031 (each slice goes on from the last)
            yield Batch([name for name, _ in group], np.stack([values for _, values in group]))


def _items(
    inputs: list[Path | np.ndarray],
    steps: Preprocessing,
    declared: Shape,
    size: int,
    skip: Callable[[CaffeError], None] | None,
) -> Iterator[tuple[str, np.ndarray]]:
    def attempt(path: Path) -> np.ndarray | CaffeError:
        try:
            return steps.image(path)[0]
        except CaffeError as error:
            return error

    for are_images, run in groupby(inputs, lambda each: isinstance(each, Path) and each.suffix != ".npy"):
        if not are_images:
            for each in run:  # noqa: B031
                for batch in _slices(each, steps, declared, size):
                    yield from zip(batch.names, batch.values)
            continue
        steps.refuse_unknown_images()
        paths = [each for each in run if isinstance(each, Path)]  # noqa: B031
        for start in range(0, len(paths), size):
            for path, made in zip(
                paths[start : start + size], parallel_map(attempt, paths[start : start + size])
            ):
                if not isinstance(made, CaffeError):
                    yield str(path), made
                elif skip:
                    skip(made)
                else:
                    raise made


def _slices(given: Path | np.ndarray, steps: Preprocessing, declared: Shape, size: int) -> Iterator[Batch]:
    name, array = (str(given), read_npy(given)) if isinstance(given, Path) else ("array", given)
    items = steps.items(array, declared, name)
    for start in range(0, len(items), size):
        values = steps.array(items[start : start + size], name)
        yield Batch(
            [f"{name}[{start + n}]" for n in range(len(values))] if len(items) > 1 else [name], values
        )
