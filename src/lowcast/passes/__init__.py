"""Apply a plan. Each step is a named pass that edits a model in place."""
