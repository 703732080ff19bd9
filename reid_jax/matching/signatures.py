"""A few numbers that tell whether two features of one model are of the same picture."""

import numpy as np

from reid_jax.features import Crops, unit_length
from reid_jax.matching.distances import blocks

LENGTH = 8
TOLERANCE = 1e-3  # Two embeddings of one picture differ in their last digits.


def signatures(features: np.ndarray, centre: np.ndarray | float = 0) -> np.ndarray:
    # Fixed, scattered directions. Exports store signatures, so these must never change.
    directions = np.sin(np.arange(features.shape[1] * LENGTH, dtype=float) ** 2)
    directions = directions.reshape(-1, LENGTH).astype(np.float32)
    parts = [
        unit_length(features[block] - centre) @ directions for block in blocks(*features.shape)
    ]
    return np.concatenate(parts, dtype=np.float32)


def among(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Mark the wanted signatures that are known."""
    from scipy.spatial import KDTree  # SciPy is slow to import.

    distances, _ = KDTree(known, balanced_tree=False).query(wanted, distance_upper_bound=TOLERANCE)
    return np.isfinite(distances)


def copies(crops: Crops, others: Crops) -> np.ndarray:
    """Mark the crops whose picture is also one of the others."""
    centre = crops.features.mean(0)  # Far from the origin, all features point one way.
    return among(signatures(others.features, centre), signatures(crops.features, centre))


def other_people(crops: Crops, marked: np.ndarray) -> np.ndarray:
    """Mark the crops of the people who have no marked crop."""
    return ~np.isin(crops.people, crops.people[marked])
