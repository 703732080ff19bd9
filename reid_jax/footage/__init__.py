"""Recorded video."""
