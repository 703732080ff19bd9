"""People and cameras are any text. These helpers turn the text into numbers."""

import re

import numpy as np


def natural_order(*labels: np.ndarray) -> np.ndarray:
    """Return the distinct labels, sorted so that `c2` comes before `c10`."""

    def key(label: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]{1,18})", label)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], label

    return np.array(sorted(set().union(*(each.tolist() for each in labels)), key=key), str)


def codes(labels: np.ndarray, names: np.ndarray | None = None) -> np.ndarray:
    """Return each label's position in `names`, or -1. The default names are its natural order."""
    names = natural_order(labels) if names is None else names
    position = {name: index for index, name in enumerate(names.tolist())}
    return np.array([position.get(label, -1) for label in labels.tolist()], np.int32)


def groups(numbers: np.ndarray, count: int | None = None) -> list[np.ndarray]:
    """Return the ascending rows that hold each of 0, 1, 2, ... Rows holding -1 are in no group."""
    sizes = np.bincount(numbers + 1, minlength=(count or 0) + 1)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(sizes)[:-1])[1:]
