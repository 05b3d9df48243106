"""The part of `cv2.dnn` that ran Caffe models, which OpenCV 5 removed. The names are OpenCV's."""

from minicaffe.dnn.custom import registerLayer, unregisterLayer
from minicaffe.dnn.installing import install
from minicaffe.dnn.layer import Layer
from minicaffe.dnn.models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from minicaffe.dnn.net import Net
from minicaffe.dnn.reading import readNet, readNetFromCaffe
from minicaffe.dnn.shrinking import shrinkCaffeModel

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "install",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "shrinkCaffeModel",
    "unregisterLayer",
]
