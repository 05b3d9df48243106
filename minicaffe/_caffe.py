"""The names of Caffe's compiled module, for scripts that import from it."""

from minicaffe import *  # noqa: F403
from minicaffe import __version__  # noqa: F401
from minicaffe.blob import Blob, BlobVec  # noqa: F401
from minicaffe.proto.caffe_pb2 import LayerParameter, SolverParameter  # noqa: F401

# Caffe's other C++ vectors, as the types that stand for them here.
IntVec = tuple
BoolVec = DtypeVec = LayerVec = NetVec = RawBlobVec = StringVec = list
