"""Whether the back end, the clocks and the kernels work on this machine."""
