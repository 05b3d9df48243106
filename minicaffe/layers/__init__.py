"""The layer types. Importing this package registers every one."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from minicaffe import net_spec

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def __getattr__(type_name: str) -> Callable[..., Any]:
    """`from caffe import layers as L` gives this package, so `L.Convolution` must be NetSpec's factory."""
    factory: Callable[..., Any] = getattr(net_spec.layers, type_name)
    return factory
