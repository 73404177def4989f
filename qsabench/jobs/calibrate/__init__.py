"""What this machine can resolve."""
