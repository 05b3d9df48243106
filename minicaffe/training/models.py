"""The net or solver file that a user means by a file, a folder, or the name of a bundled model."""

from __future__ import annotations

import os
from pathlib import Path

from minicaffe.errors import CaffeError, MissingData, did_you_mean, quoted
from minicaffe.log import HEADLINE, logger
from minicaffe.training.folder import RunFolder

_PACKAGE = Path(__file__).parents[1]
BUNDLED = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"  # in a clone
NET, SOLVER = "net.prototxt", "solver.prototxt"


def file_meant(path: Path, names: tuple[str, ...] = (SOLVER, NET)) -> Path:
    """`path`; or if it is a folder, the first of `names` in it; or if it is absent, a bundled net."""
    if not os.path.exists(path):
        return _bundled(path)
    if ".caffemodel" in path.suffixes[-2:] and path.suffix in (".caffemodel", ".h5"):
        raise CaffeError(f"{quoted(path)} holds weights, where a net is needed", help="give its prototxt")
    if not path.is_dir():
        return path
    for name in names:
        if (file := RunFolder(path).file(name)).is_file():
            return file
    raise MissingData(f"the folder {quoted(path)} has no {' or '.join(names)}", help="name the file itself")


def _bundled(path: Path) -> Path:
    """An installed wheel answers to the paths of a clone too, so that the same commands serve both."""
    models = sorted(file.parent.name for file in BUNDLED.glob(f"*/{NET}"))
    for name in models:
        if path in (Path(name), Path("models", name), Path("models", name, NET)):
            logger.info("Using the bundled model %s", BUNDLED / name / NET, extra=HEADLINE)
            return BUNDLED / name / NET
    if len(path.parts) == 1 and not path.suffix:
        cure = did_you_mean(path.name, models) or f"the bundled models are {', '.join(models)}"
        raise MissingData(f"there is no file or bundled model {quoted(path)}", help=cure)
    return path
