"""Importing a file of the user's, as pytest or `python -m` would."""
