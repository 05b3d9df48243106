"""What HDF5 weights and HDF5 solver states share."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats import binary
from minicaffe.formats.blobs import as_floats, check_shape
from minicaffe.formats.paths import PathLike
from minicaffe.formats.wire import Damaged, Truncated

_BEST_COMPRESSION = 1100  # deflate reaches 1032 to 1


def import_h5py() -> Any:
    """From Python 3.15 on it is not installed with minicaffe, since it has no wheel there."""
    try:
        import h5py
    except ModuleNotFoundError:
        cure = "pip install h5py; if that wants a compiler, use conda's h5py, or Python 3.14 or earlier"
        raise CaffeError("HDF5 files need the package h5py", help=cure) from None
    return h5py


@contextmanager
def reading(path: PathLike, wanted: str) -> Iterator[dict[str, Any]]:
    """The groups and datasets of a file by their paths, for use inside `binary.opened`.

    Nothing outside the file is followed, and it cannot claim more values than it could hold.
    """
    h5py = import_h5py()
    try:
        with open(path, "rb") as stream, h5py.File(stream) as file:
            items: dict[str, Any] = {}
            file.visititems(items.__setitem__)
            datasets = [item for item in items.values() if isinstance(item, h5py.Dataset)]
            if any(dataset.external or dataset.is_virtual for dataset in datasets):
                raise Damaged("it keeps values in other files")
            room = min(binary.MAX_FILE, _BEST_COMPRESSION * os.path.getsize(path))
            if sum(dataset.nbytes for dataset in datasets) > room:
                raise Damaged("it declares more values than it can hold")
            is_weights = isinstance(items.get("data"), h5py.Group)
            found = binary.WEIGHTS if is_weights else binary.STATE if "history" in items else "HDF5 data"
            if found != wanted:
                raise binary.wrong_kind(path, found, wanted)
            yield items
    except (Damaged, CaffeError):
        raise
    # h5py sorts the library's complaints about a bad file into all of these.
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as fault:
        if "truncated file" in str(fault):
            raise Truncated(f"it ends at byte {os.path.getsize(path):,}") from None
        raise Damaged(printable(str(fault))) from None


def array_of(dataset: Any) -> np.ndarray:
    if getattr(dataset, "shape", None) is None or dataset.dtype.kind not in "fiu":
        raise Damaged(f"{quoted(dataset.name)} is not an array of numbers")
    check_shape(dataset.shape)
    return as_floats(np.asarray(dataset[()]))


@contextmanager
def writing(file: BinaryIO) -> Iterator[Any]:
    """An HDF5 file that is built in memory, since the library does not recover from a full disk."""
    h5py = import_h5py()
    image = io.BytesIO()
    with h5py.File(image, "w") as root:
        yield root
    file.write(image.getbuffer())
