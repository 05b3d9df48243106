from caffe import *
from minicaffe._caffe import *
