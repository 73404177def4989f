"""Qwen Sparse Attention: an indexer picks blocks of earlier tokens, and attention reads only those."""
