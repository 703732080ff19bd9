"""Says which of the data's optional columns had no part in a result."""

from collections.abc import Collection, Iterable

from reid_jax.features import FeatureSet
from reid_jax.matching.methods import Method

READERS = {"time": "The method adaptive_time", "mask": "The hierarchical experiment"}


def columns_of(features: FeatureSet) -> set[str]:
    return {name for crops in features.splits.values() for name in crops.columns()}


def read_by(methods: Iterable[Method]) -> set[str]:
    return {"time" for method in methods if method.reads_times}


def unused_notes(columns: Collection[str]) -> list[str]:
    """Return a note for each. Tracks have their own, as scoring and training use them apart."""
    return [
        f"The data's `{name}` column is not used to rank. {reader} uses it."
        for name, reader in READERS.items()
        if name in columns
    ]
