"""From a target to a saved result: scenarios, worker processes, saving and resuming."""
