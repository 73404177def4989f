"""Preparing q, k and v for attention: per-head RMSNorm, RoPE and the head-major layout."""
