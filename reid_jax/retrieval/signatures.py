"""A few numbers that tell whether two features of one model are of the same picture."""

import numpy as np

from reid_jax.features import unit_length

LENGTH = 8
TOLERANCE = 1e-3  # Two embeddings of one picture differ in their last digits.


def signatures(features: np.ndarray) -> np.ndarray:
    # Fixed, scattered directions. Exports store signatures, so these must never change.
    directions = np.sin(np.arange(features.shape[1] * LENGTH, dtype=float) ** 2)
    return (unit_length(features) @ directions.reshape(-1, LENGTH)).astype(np.float32)


def among(known: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Mark the features whose signature is one of `known`."""
    from scipy.spatial import KDTree  # SciPy is slow to import.

    distances, _ = KDTree(known).query(signatures(features), distance_upper_bound=TOLERANCE)
    return np.isfinite(distances)
