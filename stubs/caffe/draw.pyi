from minicaffe.draw import *
