"""Acting on another package once the program imports it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module `name`: now if it is loaded, or else as soon as it is.

    Importing it here would cost time, and come before the settings that a script makes first.
    """
    if module := sys.modules.get(name):
        action(module)
    elif not any(isinstance(x, _Watcher) and (x.name, x.action) == (name, action) for x in sys.meta_path):
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """A finder that lets the others find one module, and then stands in for its loader."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action
        self._is_busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._is_busy:
            return None
        self._is_busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_busy = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def load(self, loader: Any, module: ModuleType) -> None:
        self._is_busy = True  # cv2 imports a second module of its own name
        try:
            loader.exec_module(module)
        finally:
            self._is_busy = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self.action(sys.modules.get(self.name, module))


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.load(self._loader, module)
