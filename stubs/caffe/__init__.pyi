"""`import caffe` gives minicaffe itself. This tells type checkers and editors so."""

from typing import Any

from minicaffe import TEST as TEST
from minicaffe import TRAIN as TRAIN
from minicaffe import __version__ as __version__
from minicaffe.backends import join_ranks as join_ranks
from minicaffe.backends import set_device as set_device
from minicaffe.backends import set_mode_cpu as set_mode_cpu
from minicaffe.backends import set_mode_gpu as set_mode_gpu
from minicaffe.backends import set_num_threads as set_num_threads
from minicaffe.backends import set_precision as set_precision
from minicaffe.classifier import Classifier as Classifier
from minicaffe.detector import Detector as Detector
from minicaffe.errors import CaffeError as CaffeError
from minicaffe.layers.python import Layer as Layer
from minicaffe.layers.registry import layer_type_list as layer_type_list
from minicaffe.layers.registry import register as register
from minicaffe.log import init_log as init_log
from minicaffe.net import Net as Net
from minicaffe.net_spec import NetSpec as NetSpec
from minicaffe.net_spec import params as params
from minicaffe.net_spec import to_proto as to_proto
from minicaffe.prediction import predict as predict
from minicaffe.quantization import quantize as quantize
from minicaffe.ranks import NCCL as NCCL
from minicaffe.ranks import has_nccl as has_nccl
from minicaffe.ranks import set_multiprocess as set_multiprocess
from minicaffe.ranks import set_solver_count as set_solver_count
from minicaffe.ranks import set_solver_rank as set_solver_rank
from minicaffe.ranks import solver_count as solver_count
from minicaffe.ranks import solver_rank as solver_rank
from minicaffe.seeds import set_random_seed as set_random_seed
from minicaffe.solver import AdaDeltaSolver as AdaDeltaSolver
from minicaffe.solver import AdaGradSolver as AdaGradSolver
from minicaffe.solver import AdamSolver as AdamSolver
from minicaffe.solver import NesterovSolver as NesterovSolver
from minicaffe.solver import RMSPropSolver as RMSPropSolver
from minicaffe.solver import SGDSolver as SGDSolver
from minicaffe.solver import Solver as Solver
from minicaffe.solver import get_solver as get_solver
from minicaffe.timer import Timer as Timer

from . import classifier as classifier
from . import detector as detector
from . import io as io
from . import net_spec as net_spec
from . import proto as proto

layers: Any  # a function for each layer type

def log(text: str) -> None: ...
def __getattr__(name: str) -> Any: ...
