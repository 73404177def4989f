"""The process that runs users' code. The command itself never imports that code, nor MLX."""
