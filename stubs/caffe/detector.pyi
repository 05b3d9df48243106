from minicaffe.detector import *
