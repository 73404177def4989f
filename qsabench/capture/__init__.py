"""Saved activations: their format, recording them, and synthetic stand-ins."""
