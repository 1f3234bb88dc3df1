"""Find the cheapest plan within a tolerance. `lower.py` holds the whole sequence."""
