"""Replaying the QSA reference records, which hold the hashes of another implementation's outputs."""
