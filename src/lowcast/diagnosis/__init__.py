"""Find where wrong numbers come from."""
