"""The patches that `--patch` knows by name."""
