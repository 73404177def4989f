"""The JSON result: its schema, and reading, writing and comparing it."""
