"""Records of output hashes: a gate on exact bits."""
