"""HDF5Data and HDF5Output."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data.lists import read_file_list
from minicaffe.data.order import ROWS, Order, generator
from minicaffe.data.tables import HDF5_MAGIC, Table, equal_rows, hdf5_tables
from minicaffe.errors import CaffeError, did_you_mean, quoted, shape_text
from minicaffe.formats.hdf5 import import_h5py
from minicaffe.formats.paths import atomic_write, reporting
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.data import Stored
from minicaffe.layers.registry import register


@register("HDF5Data")
class HDF5Data(Stored):
    """Each top's rows from the dataset of its name, in each of the HDF5 files that `source` lists."""

    param_name = "hdf5_data_param"

    def setup(self) -> None:
        super().setup()
        if self.spec.HasField("transform_param"):
            cure = "store the data transformed, or use a Feed layer, which reads HDF5 too"
            raise self.error("transform_param", "HDF5Data does not transform its data", cure)
        self._pass: tuple[int, np.ndarray, np.ndarray] | None = None  # its number, files, and their ends
        self._shuffled: tuple[tuple[int, int], np.ndarray] | None = None  # the pass and file, and its rows
        self._current = 0

    @cached_property
    def files(self) -> list[list[Table]]:
        source = self.source()
        with reporting("read", source), open(source, "rb") as file:
            if file.read(8) == HDF5_MAGIC:
                cure = "source must be a text file with the path of one HDF5 file on each line"
                raise CaffeError(f"{quoted(source)} is itself an HDF5 file", help=cure)
        files = [self._columns(path) for path in read_file_list(source, self.context.folder)]
        for columns in files:
            for column, first in zip(columns, files[0]):
                if column.shape[1:] != first.shape[1:]:
                    sizes = " and ".join(shape_text(each.shape[1:]) for each in (column, first))
                    raise CaffeError(f"{column} and the first file's have different rows: {sizes}")
        return files

    def _columns(self, path: Path) -> list[Table]:
        found = hdf5_tables(path)
        for index, top in enumerate(self.spec.top):
            if top.lstrip("/") not in found:
                cure = did_you_mean(top, found) or f"it has {', '.join(map(quoted, found)) or 'none'}"
                raise self.error(f"top.{index}", f"{quoted(path)} has no dataset {quoted(top)}", cure)
        columns = [found[top.lstrip("/")] for top in self.spec.top]
        equal_rows(columns)
        return columns

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([columns[0].shape[0] for columns in self.files])

    @cached_property
    def _total(self) -> int:
        return int(self.counts.sum())

    def item_count(self) -> int:
        return self._total

    @property
    def has_random_order(self) -> bool:
        return bool(self.param.shuffle)

    def item_shapes(self) -> list[Shape]:
        return [column.shape[1:] for column in self.files[0]]

    def batch(self, number: int) -> list[np.ndarray]:
        left = self.batch_size * self.ranks
        position, parts = number * left, []
        while left:
            file, rows = self._rows(position, left)
            if file != self._current:
                for column in self.files[self._current]:
                    column.release()
                self._current = file
            parts.append([column.take(rows) for column in self.files[file]])
            position, left = position + len(rows), left - len(rows)
        columns = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts))
        return [column[self.rank :: self.ranks].astype(np.float32, copy=False) for column in columns]

    def _rows(self, position: int, most: int) -> tuple[int, np.ndarray]:
        """The file that `position` of the endless sequence falls in, and its rows from there on."""
        epoch, at = divmod(position, self._total)
        count, seed = len(self.files), self.context.seed
        if self._pass is None or self._pass[0] != epoch:
            files = Order(count, self.param.shuffle, seed).take(epoch * count, count)
            self._pass = epoch, files, np.cumsum(self.counts[files])
        _, files, ends = self._pass
        turn = ends.searchsorted(at, "right")
        file = int(files[turn])
        size = int(self.counts[file])
        first = at - int(ends[turn]) + size
        if not self.param.shuffle:
            return file, np.arange(first, min(first + most, size))
        if self._shuffled is None or self._shuffled[0] != (epoch, file):
            self._shuffled = (epoch, file), generator(seed, ROWS, epoch, file).permutation(size)
        return file, self._shuffled[1][first : first + most]


@register("HDF5Output")
class HDF5Output(Layer):
    """Writes its two bottoms to the 4-axis datasets "data" and "label" of `file_name`.

    A run's first pass replaces the file, and each later one adds its rows.
    """

    bottom_count = (2, 2)
    top_count = (0, 0)
    on_host = True

    def setup(self) -> None:
        if not self.spec.hdf5_output_param.file_name:
            raise self.error("hdf5_output_param", "hdf5_output_param has no file_name")
        self.path = Path(self.spec.hdf5_output_param.file_name).absolute()

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        if not bottoms[0] or bottoms[0][:1] != bottoms[1][:1]:
            sizes = " and ".join(map(shape_text, bottoms))
            raise self.error("bottom.1", f"the bottoms must have the same number of items, but are {sizes}")
        return []

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], None]:
        h5py = import_h5py()
        arrays = {
            name: x.reshape(x.shape + (1,) * (4 - x.ndim)) for name, x in zip(("data", "label"), bottoms)
        }
        if run.count == 0 or not self.path.exists():
            with atomic_write(self.path) as stream, h5py.File(stream, "w") as file:
                for name, x in arrays.items():
                    file.create_dataset(name, data=x, maxshape=(None, *x.shape[1:]))
            return [], None
        with reporting("write", self.path), h5py.File(self.path, "r+") as file:
            for name, x in arrays.items():
                if name not in file or file[name].maxshape != (None, *x.shape[1:]):
                    raise self.error(
                        "bottom.0", f"{quoted(self.path)} cannot take rows of {shape_text(x.shape[1:])}"
                    )
            for name, x in arrays.items():
                count = len(file[name])
                file[name].resize(count + len(x), 0)
                file[name][count:] = x
        return [], None
