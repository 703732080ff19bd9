"""Euclidean distances and nearest neighbours, in blocks."""

from collections.abc import Iterator

import numpy as np

from reid_jax.features import Rows

BLOCK = 1 << 22  # Entries of a distance matrix that are held at once.
CACHED = 1 << 19  # Entries that stay in a processor's cache.


def blocks(rows: int, columns: int, entries: int = BLOCK, at_least: int = 1) -> Iterator[slice]:
    """Cut rows into runs of about `entries` entries. A product needs some rows to be quick."""
    step = max(at_least, entries // max(columns, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def squared_lengths(features: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", features, features)


def products(features: np.ndarray, points: np.ndarray, rows: Rows) -> np.ndarray:
    """Return features @ points[rows].T. For a search, copying many points would cost the most."""
    if isinstance(rows, slice) or len(features) > 8 or 4 * len(rows) < len(points):
        return features @ points[rows].T
    return (features @ points.T)[:, rows]


class Euclidean:
    """Distances to fixed points, in float32, by one matrix product."""

    def __init__(self, points: np.ndarray) -> None:
        self._centre = _round_centre(points)
        self._points = np.empty((len(points), points.shape[1] + 2), np.float32)
        centred = np.subtract(points, self._centre, out=self._points[:, :-2], casting="same_kind")
        self._points[:, -2] = squared_lengths(centred)
        self._points[:, -1] = 1

    def squared(self, features: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        """Return [features, rows]. Rounding can leave an entry just below zero."""
        centred = (features - self._centre).astype(np.float32, copy=False)
        ones = np.ones(len(centred), np.float32)
        extended = np.column_stack([-2 * centred, ones, squared_lengths(centred)])
        return products(extended, self._points, rows)

    def __call__(self, features: np.ndarray, rows: Rows = slice(None)) -> np.ndarray:
        return root(self.squared(features, rows))


def root(squared: np.ndarray) -> np.ndarray:
    """Turn squared distances into distances, in place."""
    return np.sqrt(np.maximum(squared, 0, out=squared), out=squared)


def _round_centre(points: np.ndarray) -> np.ndarray:
    """Return a point near the mean. Far from the origin, |a|² + |b|² - 2ab loses every digit.

    It lies on a coarse binary grid, so that subtracting it keeps exact ties exact.
    """
    points = points[:: len(points) // 4096 + 1]
    mean = points.mean(0, dtype=np.float64)
    if spread := float(np.ptp(points, axis=0).mean()):
        grid = 2.0 ** np.floor(np.log2(spread / 4))
        mean = np.round(mean / grid) * grid
    return mean.astype(np.result_type(points.dtype, np.float32))


def nearest(distances: np.ndarray, count: int) -> np.ndarray:
    """Return each row's `count` nearest columns in order. Ties go to the earlier column."""
    rows, columns = distances.shape
    group = min(32, columns // (4 * count))
    if group < 2:
        return np.argsort(distances, axis=1, kind="stable")[:, :count]
    # The count-th least of the groups' minima bounds the answer, and is far cheaper than a
    # partition of the whole row.
    minima = distances[:, : columns - columns % group].reshape(rows, group, -1).min(1)
    bound = np.partition(minima, count - 1, axis=1)[:, count - 1, None]
    row, column = divmod(np.flatnonzero(distances <= bound), columns)
    order = np.lexsort((distances[row, column], row))
    return column[order[np.searchsorted(row, np.arange(rows))[:, None] + np.arange(count)]]
