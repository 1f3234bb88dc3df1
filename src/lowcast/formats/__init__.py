"""Number formats and rounding. Nothing here knows of graphs."""
