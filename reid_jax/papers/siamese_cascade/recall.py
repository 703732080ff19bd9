"""The cascade's first level alone: how often a shortlist keeps the true match, and at what size."""

from typing import NamedTuple

import numpy as np

from reid_jax.data.dataset import Dataset
from reid_jax.evaluation.results import Row
from reid_jax.features import FeatureSet, unit_length
from reid_jax.labels import codes, groups, natural_order
from reid_jax.models.siamese import SIZE
from reid_jax.papers.siamese_cascade.shortlist import Shortlist
from reid_jax.papers.siamese_cascade.subjects import crop_colours

CROPS_PER_CLUSTER = 16
MAX_CROP_CLUSTERS = 2_000


class Descriptors(NamedTuple):
    probes: np.ndarray
    gallery: np.ndarray


def recall_rows(
    descriptors: Descriptors, matches: list[np.ndarray], clusters: int, counts: list[int], seed: int
) -> list[Row]:
    """Return a row for each count of clusters searched. `matches` are each probe's true rows."""
    findable = [probe for probe, rows in enumerate(matches) if len(rows)]
    if not findable:
        return []
    shortlist = Shortlist(descriptors.gallery, clusters, seed)
    wanted = [matches[probe] for probe in findable]
    share, recall = shortlist.recall_curve(descriptors.probes[findable], wanted)
    return [
        {
            "k": 1,
            "queries": len(findable),
            "clusters": clusters,
            "searched": count,
            "share": round(share[count - 1], 4),
            "shortlist_recall": round(recall[count - 1], 4),
        }
        for count in counts
        if count <= shortlist.clusters
    ]


def crop_recall_rows(dataset: Dataset, features: FeatureSet | None, seed: int) -> list[Row]:
    """Shortlist single crops, of which a true match from another camera must be kept."""
    query, gallery = dataset.split("query"), dataset.split("gallery")
    people = natural_order(query.records.person)
    rows_of = groups(codes(gallery.records.person, people), len(people))
    matches = [
        rows_of[person][gallery.records.camera[rows_of[person]] != camera]
        for person, camera in zip(codes(query.records.person, people), query.records.camera)
    ]
    methods = {
        "colour_cascade": Descriptors(crop_colours(query, SIZE), crop_colours(gallery, SIZE))
    }
    if features:
        sides = (unit_length(features[name].features) for name in ("query", "gallery"))
        methods["feature_cascade"] = Descriptors(*sides)
    clusters = min(-(-len(gallery) // CROPS_PER_CLUSTER), MAX_CROP_CLUSTERS)
    counts = sorted({round(count) for count in np.geomspace(1, clusters, 24)})
    return [
        {"protocol": "crop_shortlist", "method": method, **row}
        for method, descriptors in methods.items()
        for row in recall_rows(descriptors, matches, clusters, counts, seed)
    ]
