"""Engines for processors, through Numba kernels."""
