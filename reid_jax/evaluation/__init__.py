"""Protocols, metrics and fusion methods, in NumPy and SciPy alone."""
