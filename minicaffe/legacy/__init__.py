"""What scripts of Caffe's years expect to find. `minicaffe run` supplies it, and `import caffe` does not."""

from __future__ import annotations

from types import ModuleType

from minicaffe.imports import when_imported
from minicaffe.legacy import finder, hints, names

__all__ = ["install"]


def install() -> None:
    """Do in this process what `minicaffe run` does for a script. It suits a notebook's first cell."""
    from minicaffe.legacy import launch, tools

    patch()
    launch.pass_on()
    tools.supply_to_checkout()


def patch() -> None:
    """The part that every Python under `minicaffe run` does as it starts. It imports nothing heavy."""
    finder.install()
    hints.install()
    names.restore_standard_library()
    when_imported("numpy", names.restore_numpy)
    when_imported("PIL.Image", names.restore_pillow)
    when_imported("scipy", names.restore_scipy)
    when_imported("yaml", names.restore_yaml)
    when_imported("cv2", _restore_opencv)


def _restore_opencv(cv2: ModuleType) -> None:
    from minicaffe.legacy import opencv

    opencv.restore(cv2)
