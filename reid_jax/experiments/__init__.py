"""What each config measures."""
