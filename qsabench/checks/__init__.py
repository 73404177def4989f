"""Whether a candidate computes what the control does: numerics, and the guards against wrong passes."""
