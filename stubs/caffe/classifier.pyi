from minicaffe.classifier import *
