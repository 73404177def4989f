"""What a lossy patch does to a model's results: over seeds, along a sampling loop, and by module."""
