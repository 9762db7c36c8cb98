"""The ConvLSTM on processors, through Numba kernels."""
