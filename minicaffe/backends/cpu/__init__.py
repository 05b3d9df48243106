"""The default back end: NumPy, and Numba kernels on one thread pool."""
