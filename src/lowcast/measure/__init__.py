"""Run models on samples and keep statistics."""
