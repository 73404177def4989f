"""`check`: searching for inputs and sizes on which a candidate differs from its control."""
