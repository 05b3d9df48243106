from minicaffe.net_spec import *
