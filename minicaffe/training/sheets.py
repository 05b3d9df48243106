"""Pictures of a test: the confusion matrix, and the worst mistakes."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from minicaffe.data import images
from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats.paths import atomic_write
from minicaffe.layers.data import preprocessing_of
from minicaffe.training.evaluation import MOST_IN_MATRIX, Classification

_FONT_SIZE, _MARGIN = 13, 10
_TILE, _COLUMNS = 150, 8
_DARK = np.array([8, 69, 148])


def check(result: object, confusion: Path | None, mistakes: Path | None) -> None:
    """Refuse now what could not be drawn after the test."""
    for path in filter(None, (confusion, mistakes)):
        if path.suffix.lower() not in images.FORMATS:
            raise CaffeError(f"{quoted(path)} is not the name of an image", help="end it with .png")
    if not isinstance(result, Classification):
        if confusion or mistakes:
            raise CaffeError("--confusion and --mistakes need a net that compares class scores with labels")
        return
    if confusion and result.confusion is None:
        raise CaffeError(f"a confusion matrix is drawn for at most {MOST_IN_MATRIX} classes")
    if mistakes and (result.is_dense or not images.is_image_shape(result.source.top_shapes[0][1:])):
        raise CaffeError("--mistakes needs a net that gives each image one class")


def draw(result: object, confusion: Path | None, mistakes: Path | None) -> None:
    for path, drawer in (confusion, _draw_confusion), (mistakes, _draw_mistakes):
        if path and isinstance(result, Classification):
            drawer(result, path)


def _draw_confusion(result: Classification, path: Path) -> None:
    """A row for each true class. A cell's shade is its share of the row, so rare classes show too."""
    assert result.confusion is not None
    used = np.flatnonzero(result.counts + result.predicted)
    matrix, names = result.confusion[np.ix_(used, used)], [_cut(result.names[index], 200) for index in used]
    font = ImageFont.load_default(_FONT_SIZE)
    has_counts = len(used) <= 40
    cell = max(round(font.getlength(str(matrix.max(initial=0)))) + 10, 36) if has_counts else _FONT_SIZE + 2
    edge = round(max([110, *map(font.getlength, names)])) + 2 * _MARGIN
    side = edge + cell * len(used) + _MARGIN
    sheet = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(sheet)
    heading = Image.new("RGB", (edge, side), "white")  # it is turned, to stand on top
    for target, x, anchor in (pen, edge - _MARGIN, "rm"), (ImageDraw.Draw(heading), _MARGIN, "lm"):
        for place, name in enumerate(names):
            target.text((x, edge + (place + 0.5) * cell), name, "black", font, anchor)
    sheet.paste(heading.rotate(90, expand=True).crop((edge, 0, side, edge)), (edge, 0))
    pen.text((_MARGIN, _MARGIN), "rows: true\ncolumns: predicted", "grey", font)
    for (row, column), count in np.ndenumerate(matrix):
        share = count / max(matrix[row].sum(), 1)
        left, top = edge + column * cell, edge + row * cell
        shade = tuple(np.rint(247 + (_DARK - 247) * math.sqrt(share)).astype(int).tolist())
        pen.rectangle((left, top, left + cell - 2, top + cell - 2), shade)
        if count and has_counts:
            pen.text(
                (left + cell / 2, top + cell / 2), str(count), "white" if share > 0.3 else "black", font, "mm"
            )
    _save(sheet, path)


def _draw_mistakes(result: Classification, path: Path) -> None:
    """Each as the net saw it, those that it was surest of first."""
    steps = preprocessing_of([result.source.layer], result.source.tops[0])
    font, mistakes = ImageFont.load_default(_FONT_SIZE), result.mistakes
    width, height = _TILE + _MARGIN, _TILE + 3 * (_FONT_SIZE + 3) + 2 * _MARGIN
    columns, rows = min(max(len(mistakes), 1), _COLUMNS), math.ceil(max(len(mistakes), 1) / _COLUMNS)
    sheet = Image.new("RGB", (columns * width + _MARGIN, rows * height + _MARGIN), "white")
    pen = ImageDraw.Draw(sheet)
    if not mistakes:
        pen.text((_MARGIN, _MARGIN), "no mistakes", "black", font)
    for place, mistake in enumerate(mistakes):
        left, top = _MARGIN + place % _COLUMNS * width, _MARGIN + place // _COLUMNS * height
        if mistake.values is not None:
            picture = images.to_pillow(steps.undone(mistake.values))
            zoom = _TILE / max(picture.size)
            sheet.paste(
                picture.resize((math.ceil(picture.width * zoom), math.ceil(picture.height * zoom))),
                (left, top),
            )
        lines = (
            (f"is {result.names[mistake.truth]}", "black"),
            (f"{mistake.confidence:.0%} {result.names[mistake.predicted]}", "firebrick"),
            (Path(result.name_of(mistake.item)).name, "grey"),
        )
        for row, (text, colour) in enumerate(lines):
            pen.text((left, top + _TILE + 3 + row * (_FONT_SIZE + 3)), _cut(text, _TILE), colour, font)
    _save(sheet, path)


def _cut(text: str, width: int) -> str:
    font, text = ImageFont.load_default(_FONT_SIZE), printable(text)[:80]
    while font.getlength(text) > width:
        text = f"{text[:-4]}..."
    return text


def _save(sheet: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        sheet.save(file, images.FORMATS[path.suffix.lower()])
