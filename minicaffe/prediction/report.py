"""Showing predictions: as a table, as JSON, as arrays in a file, and as boxes on the pictures."""

from __future__ import annotations

import colorsys
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minicaffe.data import images
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.formats.paths import atomic_write, reporting
from minicaffe.prediction.results import Guess, Prediction

_FEW = 16  # values that are worth printing


def table(prediction: Prediction, guesses: list[list[Guess]]) -> Iterator[str]:
    """For each input, its name, then a line for each guess and for each other blob."""
    for index, (name, own) in enumerate(zip(prediction.names, guesses)):
        yield printable(name)
        for guess in own:
            spread = "" if guess.spread is None else f" +- {guess.spread:.4f}"
            box = "  at " + " ".join(f"{side:.3f}" for side in guess.box) if guess.box else ""
            label = printable(guess.label or "")
            yield f"  {guess.score:7.4f}{spread}  {guess.number:4d}  {label}{box}".rstrip()
        if prediction.detections and not own:
            yield "  nothing found"
        for blob, values in _others(prediction, index):
            shown = " ".join(f"{value:g}" for value in values.flat) if values.size <= _FEW else _range(values)
            spread = f", spread {prediction.spreads[blob][index].mean():g}" if prediction.spreads else ""
            yield f"  {printable(blob)}: {shown}{spread}"


def records(prediction: Prediction, guesses: list[list[Guess]]) -> Iterator[dict[str, Any]]:
    """The same as `table`, for JSON."""
    for index, (name, own) in enumerate(zip(prediction.names, guesses)):
        record: dict[str, Any] = {"input": name}
        if prediction.scores or prediction.detections:
            fields = (dict(zip(("class", *Guess._fields[1:]), guess)) for guess in own)
            record["boxes" if prediction.detections else "top"] = [
                {key: value for key, value in each.items() if value is not None} for each in fields
            ]
        for blob, values in _others(prediction, index):
            entry = record.setdefault("outputs", {})[blob] = {"shape": values.shape}
            if values.size <= _FEW:
                entry["values"] = values.ravel().tolist()
                if prediction.spreads:
                    entry["spread"] = prediction.spreads[blob][index].ravel().tolist()
        yield record


def _others(prediction: Prediction, index: int) -> Iterator[tuple[str, np.ndarray]]:
    shown = prediction.scores, prediction.detections
    return ((name, rows[index]) for name, rows in prediction.outputs.items() if name not in shown)


def _range(values: np.ndarray) -> str:
    return f"{shape_text(values.shape)} values from {values.min():g} to {values.max():g}"


def save(prediction: Prediction, path: Path) -> None:
    """An npz file with each blob by name, "BLOB/spread", and "BLOB/N" for rows that differ in shape."""
    arrays = prediction.outputs | {f"{name}/spread": rows for name, rows in prediction.spreads.items()}
    arrays.setdefault("inputs", np.array(prediction.names))
    # Not `np.savez`, which would take a blob called "file" for its own argument.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, rows in arrays.items():
            parts = (
                {f"{name}/{i}": row for i, row in enumerate(rows)} if isinstance(rows, list) else {name: rows}
            )
            for key, values in parts.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)


class Canvas:
    """A folder for pictures with their boxes: NAME.boxes.jpg, numbered where names repeat."""

    def __init__(self, folder: Path) -> None:
        with reporting("make the folder", folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.used: Counter[str] = Counter()

    def draw(self, names: list[str], boxes: list[list[Guess]]) -> None:
        for picture, own in zip(map(Path, names), boxes):
            if ".npy" in picture.suffix:
                raise CaffeError(f"boxes are drawn only on image files, and {quoted(picture)} is an array")
            self.used[key := picture.stem.lower()] += 1
            again = f".{self.used[key]}" if self.used[key] > 1 else ""
            suffix = ".png" if picture.suffix.lower() == ".png" else ".jpg"
            _draw(picture, own, self.folder / f"{picture.stem}.boxes{again}{suffix}")


def _draw(picture: Path, boxes: list[Guess], target: Path) -> None:
    from PIL import ImageDraw, ImageFont

    image = images.to_pillow(images.load(picture))
    pen, line = ImageDraw.Draw(image), max(1, round(max(image.size) / 300))
    font = ImageFont.load_default(max(11, 7 * line))
    for guess in reversed(boxes):  # the best goes on top
        corners = (np.clip(guess.box or (), 0, 1).reshape(2, 2) * (np.array(image.size) - 1)).round()
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(guess.number * 0.618 % 1, 0.7, 1))
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        caption = f" {printable(guess.label or f'class {guess.number}:')} {guess.score:.2f} "
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        x, y = max(0, min(left, image.width - width)), max(0, top - height - line)
        pen.rectangle((x, y, x + width, y + height + line), fill=colour)
        pen.text((x, y), caption, "black", font)
    with atomic_write(target) as file:
        image.save(file, images.FORMATS[target.suffix], quality=95)
