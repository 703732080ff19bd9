"""One fit loop and its tasks."""
