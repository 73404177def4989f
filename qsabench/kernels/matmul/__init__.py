"""Tiled Y = X · Wᵀ, with dense or MLX-quantised weights."""
