"""Loading, patching and profiling a whole model."""
