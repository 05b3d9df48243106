"""Making `caffe` a second name of minicaffe."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import PIL.Image  # noqa: F401 (pycaffe loads it, so scripts get by with `import PIL`)

import minicaffe


class _Submodules:
    """Makes `caffe.x` the very module `minicaffe.x`. Python alone would run its file a second time."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("caffe.") and importlib.util.find_spec(f"mini{name}"):
            return ModuleSpec(name, self)  # type: ignore[arg-type]  # (importlib.abc is slow to import)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"mini{module.__name__}")


def install() -> None:
    sys.meta_path.insert(0, _Submodules())
    sys.modules["caffe"] = minicaffe
