"""The tasks. Each reads a model's outputs as its users would, and turns two answers into an `Outcome`."""
