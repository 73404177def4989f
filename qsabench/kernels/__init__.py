"""Operators: each has a plain MLX version beside its CUDA and Metal kernels.

dispatch.py says how one of them is chosen, and registry.py lists the operators.
"""
