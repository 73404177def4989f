"""`model --lossy` and `model --loop`: each setting's speed against its quality."""
