"""Engines for NVIDIA GPUs. They need only PyTorch, Triton and NumPy."""
