"""Fit weights in blocks to data, for layers whose activations stay in float. Start reading at `sweep.py`."""
