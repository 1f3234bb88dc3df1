"""Rules that protect nodes from 16-bit floats before any search, from measured ranges and from structure."""
