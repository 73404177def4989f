"""Measuring one trial: schedule, clocks, sampling, numerics, guards, and the environment."""
