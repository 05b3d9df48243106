from minicaffe.io import *
