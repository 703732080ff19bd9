"""What only one of the two papers needs."""
