"""Training curves as a picture."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats.paths import atomic_write
from minicaffe.training.logs import RATE, Curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_OUTPUTS = 7  # panels, besides the loss and the rate


def save_plot(runs: dict[str, Curves], path: Path) -> None:
    """Draw `runs`, by their labels, in the format that the suffix of `path` names."""
    figure = draw(runs)
    kind = path.suffix.lower().lstrip(".")
    if kind not in figure.canvas.get_supported_filetypes():
        raise CaffeError(f"cannot tell the picture format of {quoted(path)}", help="use .png, .svg or .pdf")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=130)


def draw(runs: dict[str, Curves]) -> Figure:
    """One panel for each quantity and one colour for each run. Test curves carry markers."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise CaffeError("plotting needs matplotlib", help='pip install "minicaffe[plot]"') from None

    names = _panels(runs)
    columns = len(names) if len(names) <= 3 else 2 if len(names) == 4 else 3
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.5 * rows + 0.4), layout="constrained")
    legend: dict[tuple[int, str], tuple[Line2D, str]] = {}
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, position, sharex=next(iter(figure.axes), None))
        for colour, (label, curves) in enumerate(runs.items()):
            for (phase, quantity), points in curves.items():
                if quantity == name:
                    look = _look(phase, name, len(points))
                    (line,) = axes.plot(list(points), list(points.values()), color=f"C{colour}", **look)
                    legend.setdefault((colour, phase), (line, _literal(f"{label}, {phase}")))
        _finish(axes, name)
    lines, labels = zip(*(legend[key] for key in sorted(legend)))
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(runs), 4), frameon=False)
    return figure


def _panels(runs: dict[str, Curves]) -> list[str]:
    """The loss, the test outputs, the other outputs, the rate."""
    keys = sorted((key for curves in runs.values() for key in curves), key=lambda key: key[0] == "train")
    names = dict.fromkeys(name for _, name in keys)
    outputs = [name for name in names if name not in ("loss", RATE[1])][:_MOST_OUTPUTS]
    return [name for name in ("loss", *outputs, RATE[1]) if name in names]


def _look(phase: str, name: str, count: int) -> dict:
    if phase == "train":
        faint = name != RATE[1]
        return {"linewidth": 1 if faint else 1.6, "alpha": 0.5 if faint else 1, "marker": "." * (count == 1)}
    marker = "os^Dv"[int(phase.removeprefix("test") or 0) % 5]
    return {"linewidth": 1.6, "marker": marker, "markersize": 4, "markevery": count // 25 + 1, "zorder": 3}


def _finish(axes: Axes, name: str) -> None:
    axes.set(title=_literal(name), xlabel="iteration")
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    low, high = axes.dataLim.intervaly
    if "loss" in name.lower() and low > 0 and high > 20 * low:
        axes.set_yscale("log")


def _literal(text: str) -> str:
    """`text` as matplotlib must be given it so as not to read it as a formula."""
    return printable(text).replace("$", r"\$")
