"""The layer types that only forks of Caffe have."""
