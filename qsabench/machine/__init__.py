"""The machine: its back end, its environment, its power and heat, and pinning to a core."""
