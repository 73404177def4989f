"""Passes over whole rows: a diffusion block's modulated norm, the rounding to rotated int8, or both."""
