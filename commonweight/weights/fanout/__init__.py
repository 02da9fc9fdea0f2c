"""Nodes pass blocks on to each other. `picking`, `neighbours` and `rationing` decide, and have no I/O."""
