"""Render results for the terminal, as JSON and as HTML."""
