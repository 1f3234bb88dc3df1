"""The oracle: what a model should give, and how far rounding can take a result from that.

Two runtimes can share a bug, so neither can judge the other. The oracle runs a model in float64 and NumPy instead.
Beside that exact run it makes a few draws: runs with noise of the size that rounding adds. Their spread is the
tolerance by which a backend's result is judged.
"""
