"""Groups a site's crops with a model, and judges whether the groups are worth learning from."""

from typing import NamedTuple

import numpy as np

from reid_jax.data.feeds import Source
from reid_jax.errors import UserError
from reid_jax.features import unit_length
from reid_jax.matching.people import People, find_people
from reid_jax.retrieval.embedder import Embedder
from reid_jax.training.unlabelled import Unlabelled
from reid_jax.workdir.model_files import StoredModel

NOBODY = -1
MIN_CROPS, MIN_PEOPLE = 300, 50


class NothingToLearn(UserError):
    """Training on these crops would more likely harm the model than help it."""


class Clusters(NamedTuple):
    features: np.ndarray
    people: People
    # From 0, for the people whom two cameras saw, and NOBODY for the rest. Those are mostly parts
    # of other people, and training would push them further away.
    person: np.ndarray

    @property
    def travellers(self) -> int:
        return int(self.person.max()) + 1


def cluster(site: Unlabelled, source: Source, model: StoredModel, likely: float) -> Clusters:
    features = unit_length(Embedder(model).embed_rows(source.read, len(site), site.crops.camera))
    people = find_people(
        site.crops.with_features(features), same=site.same, different=site.different, likely=likely
    )
    sightings = np.unique(np.stack([people.person, site.camera]), axis=1)
    travelled = np.bincount(sightings[0]) > 1
    return Clusters(
        features, people, np.where(travelled, travelled.cumsum() - 1, NOBODY)[people.person]
    )


def check_site(site: Unlabelled) -> None:
    if len(site) < MIN_CROPS:
        raise NothingToLearn(f"It needs at least {MIN_CROPS} crops, and there are {len(site):,}.")
    if not site.camera.any():
        raise NothingToLearn(
            "It learns from people who pass several cameras, and these crops name one. Give each "
            "camera a subfolder, or give a CSV with a `camera` column."
        )


def check_clusters(clusters: Clusters, people_per_batch: int) -> None:
    if not clusters.people.shared:
        raise NothingToLearn(
            "The cameras seem to share nobody: crops of two cameras are no nearer than strangers. "
            "If they do share people, start from a better model."
        )
    if clusters.travellers < (needed := max(MIN_PEOPLE, people_per_batch)):
        raise NothingToLearn(
            f"It needs {needed} people whom two cameras saw, and found {clusters.travellers}."
        )
