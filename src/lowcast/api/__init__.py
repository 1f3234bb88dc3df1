"""One function for each command, with its typed result."""
