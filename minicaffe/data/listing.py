"""The forks' lists, which have several columns."""

from __future__ import annotations

from pathlib import Path

from minicaffe.data.lists import lines_of, locate
from minicaffe.errors import CaffeError, MissingData, Position, printable, quoted


class Listing:
    """A text file with `columns` words on each line. Only the first, a path, may hold spaces.

    Paths are put after `root`, and tried from the working directory, `folder` and the list's own folder.
    """

    def __init__(self, path: Path, root: str, folder: Path, form: str, columns: int) -> None:
        self.path, self.root, self.form = path, root, form
        self.folders = [place.absolute() for place in (Path(), folder, path.parent)]
        self.lines = [(number, line) for number, line in lines_of(path) if not line.startswith("#")]
        self.rows = [line.rsplit(None, columns - 1) for _, line in self.lines]
        if not self.rows:
            raise CaffeError(f"{quoted(path)} lists nothing")
        for index, row in enumerate(self.rows):
            if len(row) < columns:
                raise self.error(index, f"a line must have {form}")

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, index: int, message: str, kind: type[CaffeError] = CaffeError) -> CaffeError:
        number, line = self.lines[index]
        return kind(message, position=Position(printable(str(self.path)), number, 1, len(line), line))

    def number(self, index: int, column: int) -> int:
        try:
            return int(self.rows[index][column])
        except ValueError:
            raise self.error(index, f"a line must have {self.form}") from None

    def file(self, index: int, column: int = 0, inside: str = "") -> Path:
        """The file that a column names, or one `inside` that folder."""
        name = self.rows[index][column] + (inside and f"/{inside}")
        joined = self.root + name
        found = locate(joined, self.folders) or (self.root and locate(f"{self.root}/{name}", self.folders))
        if not found:
            raise self.error(index, f"cannot find {quoted(joined)}", MissingData)
        return found
