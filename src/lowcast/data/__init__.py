"""Users' samples: read, checked against a model, and streamed."""
