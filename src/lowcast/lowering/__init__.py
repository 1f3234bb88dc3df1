"""Find the cheapest plan within a tolerance."""
