"""People and cameras are any text. Every format's labels are read here, and numbered."""

import decimal
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

# How pandas, NumPy and spreadsheets write whole numbers. Three zeros could be a thousand.
AS_FLOAT = re.compile(r"[-−]?((0|[1-9][0-9]*)([.,](00?|0{4,}))?|[0-9](\.[0-9]+)?[eE]\+0[0-9])")


def label(text: str) -> str:
    """Return a label's one spelling: no padding, `1` for `1.0`, and accents in one Unicode form."""
    text = unicodedata.normalize("NFC", text.strip())
    if not AS_FLOAT.fullmatch(text):
        return text
    number = decimal.Decimal(text.replace("−", "-").replace(",", "."))
    return str(int(number)) if number == int(number) else text


def as_labels(values: np.ndarray) -> np.ndarray:
    """Return an array of whole numbers or text as labels."""
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == np.round(values))).all():
            raise ValueError("labels must be whole numbers or text")
        values = values.astype(np.int64)
    if values.dtype.kind in "iu":
        return values.astype(str)
    texts = as_text(values)
    if all(label(text) == text for text in set(texts.tolist())):
        return texts
    return np.array([label(text) for text in texts.tolist()])


def as_text(values: np.ndarray) -> np.ndarray:
    return np.strings.decode(values) if values.dtype.kind == "S" else values.astype(str, copy=False)


def numbered(labels: Sequence[str]) -> list[str]:
    """For labels that are numbers, as in file names: spell `7` and `007` alike, the longer way."""
    spellings = {int(text): text for text in sorted(set(labels), key=len)} | {-1: "-1"}
    return [spellings[int(text)] for text in labels]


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


def in_order_of_appearance(keys: np.ndarray) -> np.ndarray:
    """Number the keys from 0 as they first appear, so that their own order plays no part."""
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.unique(first[which], return_inverse=True)[1]


def groups(numbers: np.ndarray, count: int | None = None) -> list[np.ndarray]:
    """Return the ascending rows that hold each of 0, 1, 2, ... Rows holding -1 are in no group."""
    sizes = np.bincount(numbers + 1, minlength=(count or 0) + 1)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(sizes)[:-1])[1:]


def pairs_within(numbers: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: every two positions that hold the same of some sorted numbers."""
    return pairs_up_to(np.searchsorted(numbers, numbers, "right"))


def pairs_up_to(ends: np.ndarray) -> np.ndarray:
    """Return [2, pairs]: each position with every later one that comes before its end."""
    counts = np.maximum(ends - np.arange(len(ends)) - 1, 0)
    first = np.repeat(np.arange(len(ends)), counts)
    return np.array([first, first + 1 + np.arange(len(first)) - (counts.cumsum() - counts)[first]])
