"""The modulated norm of a diffusion block: RMSNorm, then a scale and a shift from the conditioning."""
