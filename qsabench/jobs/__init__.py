"""What each command does in its own process. The benchmarks themselves run in workers."""
