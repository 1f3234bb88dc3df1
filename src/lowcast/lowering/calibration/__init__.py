"""From samples to a quantised plan's ranges, smoothing (SmoothQuant) and rounded weights (GPTQ)."""
