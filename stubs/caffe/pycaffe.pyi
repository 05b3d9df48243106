from caffe import *
