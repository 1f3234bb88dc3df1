"""Follow the batch axis through a model, and rewrite what has its size baked in."""
