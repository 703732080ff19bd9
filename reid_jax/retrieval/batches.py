"""Cuts arrays to a few fixed lengths, so that JAX compiles few shapes."""

from collections.abc import Iterator, Sequence

import numpy as np


def padded_batches(array: np.ndarray, sizes: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield runs of the largest size, and the rest padded to the least size that holds it."""
    for start in range(0, len(array), sizes[-1]):
        part = array[start : start + sizes[-1]]
        padding = next(size for size in sizes if size >= len(part)) - len(part)
        yield np.pad(part, [(0, padding)] + [(0, 0)] * (part.ndim - 1)) if padding else part
