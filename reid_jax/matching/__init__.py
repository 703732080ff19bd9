"""From features to ranked lists, in NumPy and SciPy. Nothing here reads a test label."""
