"""A base revision against the working tree, live and interleaved."""
