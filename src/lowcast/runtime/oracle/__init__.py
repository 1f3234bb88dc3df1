"""What a model should give, in float64 and by no runtime, and how far rounding can take a result from that."""
