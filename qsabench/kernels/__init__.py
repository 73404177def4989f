"""Operators: each has a plain MLX version beside its CUDA and Metal kernels."""
