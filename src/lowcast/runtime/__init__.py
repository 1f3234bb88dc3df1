"""Run models: backends, the emulator, the oracle, workloads, observers, and the cluster."""
