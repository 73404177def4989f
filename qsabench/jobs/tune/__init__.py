"""Finding the best config for each shape, and writing the table."""
