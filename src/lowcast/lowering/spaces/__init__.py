"""What there is to search over: one module each for 16-bit floats, quantisation and compute types."""
