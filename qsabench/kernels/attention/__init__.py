"""Attention in 8-bit integers, with the preparation of q, k and v inside it."""
