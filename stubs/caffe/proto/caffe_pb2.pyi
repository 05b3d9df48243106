from minicaffe.proto.caffe_pb2 import *
