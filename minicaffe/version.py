"""The release of minicaffe. `minicaffe.__version__` is that of the Caffe interface."""

VERSION = "0.1.0"
