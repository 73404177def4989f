"""Pure functions of arrays of times."""
