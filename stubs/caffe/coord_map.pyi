from minicaffe.coord_map import *
