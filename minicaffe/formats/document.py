"""A message together with where its fields were written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minicaffe.errors import CaffeError, FieldPath, Position
from minicaffe.formats.paths import PathLike

# For each field that has moved, with all that is under it, the path that it had. None: it is new.
Moves = Mapping[FieldPath, FieldPath | None]


class Document:
    """A net or a solver. It knows positions if it was parsed from text, or derived from one that was."""

    def __init__(
        self,
        message: Any,
        path: PathLike | None = None,
        locator: Callable[[FieldPath], Position | None] = lambda _: None,
    ) -> None:
        self.message = message
        self.path = None if path is None else Path(path)
        self._locator = locator

    @property
    def folder(self) -> Path:
        """Where relative paths are tried after the working directory."""
        return self.path.parent if self.path else Path()

    def locate(self, *field_path: str | int) -> Position | None:
        """Where a field is written, or else its nearest ancestor: `locate("layer", 3, "bottom", 0)`."""
        return self._locator(field_path)

    def error(self, message: str, *field_path: str | int, help: str | None = None) -> CaffeError:
        layer = None
        match field_path:
            case ("layer", int(index), *_) if index < len(self.message.layer):
                layer = self.message.layer[index].name
        return CaffeError(message, help=help, position=self.locate(*field_path), layer=layer)

    def child(self, *field_path: str | int) -> Document:
        """A sub-message, such as a net written inside a solver."""
        message = self.message
        for step in field_path:
            message = message[step] if isinstance(step, int) else getattr(message, step)
        return self.moved(message, {(): field_path})

    def edited(self, message: Any, origins: Sequence[int | None]) -> Document:
        """A changed net, whose layer i was this net's layer `origins[i]`, or is new if that is None."""
        moves: Moves = {
            ("layer", i): None if old is None else ("layer", old) for i, old in enumerate(origins)
        }
        return self.moved(message, moves)

    def moved(self, message: Any, moves: Moves) -> Document:
        """`message`, whose fields are this document's but for `moves`."""

        def locator(path: FieldPath) -> Position | None:
            for length in range(len(path), -1, -1):
                if path[:length] in moves:
                    origin = moves[path[:length]]
                    return None if origin is None else self.locate(*origin, *path[length:])
            return self.locate(*path)

        return Document(message, self.path, locator)
