"""Where Caffe keeps `Net` and the solvers, for scripts that import from it."""

from minicaffe import *  # noqa: F403
