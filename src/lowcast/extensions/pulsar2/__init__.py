"""Configs written for AXERA's `pulsar2 build`."""
