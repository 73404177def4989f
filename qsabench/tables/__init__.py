"""Tuned config tables and their lookup."""
