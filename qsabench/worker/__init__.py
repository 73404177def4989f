"""The one process boundary: benchmarks run in a worker, so that a crash or a hang costs only its trial."""
