"""Kernels that make one pass over their arrays."""
