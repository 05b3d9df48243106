"""Caffe in Python: read a prototxt, run the net, train it."""
