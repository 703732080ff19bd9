"""Samplers. A batch is a pure function of (labels, seed, step), so a resumed run is exact."""

import bisect
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from reid_jax.components import Part
from reid_jax.errors import UserError
from reid_jax.labels import groups
from reid_jax.matching.clips import Frames

Batch = dict[str, np.ndarray]  # `rows` names the items to fetch; every array leads with the batch.


class RandomImages:
    """Every image once an epoch. Batches run on across epochs, so they are always full."""

    def __init__(
        self, person: np.ndarray, people_per_batch: int, images_per_person: int, seed: int
    ) -> None:
        self.person, self.batch_size = person, people_per_batch * images_per_person
        self._epoch = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(person))
        )

    def __call__(self, step: int) -> Batch:
        epoch, place = divmod(step * self.batch_size + np.arange(self.batch_size), len(self.person))
        rows = np.concatenate(
            [self._epoch(each)[place[epoch == each]] for each in np.unique(epoch)]
        )
        return {"rows": rows.astype(np.int32), "person": self.person[rows]}


class PKSampler:
    """Several images of each of several people, repeating images only where a person lacks more."""

    def __init__(
        self, person: np.ndarray, people_per_batch: int, images_per_person: int, seed: int
    ) -> None:
        self.person, self.seed, self.rows_of = person, seed, groups(person)
        self.people, self.images = people_per_batch, images_per_person
        if self.people > len(self.rows_of):
            raise UserError(
                f"A batch needs {self.people} people, but training has only {len(self.rows_of)}. "
                "Lower people_per_batch, or add people."
            )

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        chosen = rng.choice(len(self.rows_of), self.people, replace=False)
        rows = np.concatenate([self._images(self.rows_of[person], rng) for person in chosen])
        return {"rows": rows.astype(np.int32), "person": self.person[rows]}

    def _images(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.resize(rng.permutation(rows), self.images)


class IdentityEpochs(PKSampler):
    """The Bag of Tricks' RandomIdentitySampler, in which people with more images come more often.

    An epoch deals each person's images into hands, and ends when too few people have one left.
    """

    def __init__(
        self, person: np.ndarray, people_per_batch: int, images_per_person: int, seed: int
    ) -> None:
        super().__init__(person, people_per_batch, images_per_person, seed)
        self._epoch, self._starts = functools.lru_cache(4)(self._dealt), [0]
        self._lock = threading.Lock()
        self.batches_per_epoch = np.mean([len(self._epoch(epoch)) for epoch in range(4)])

    def __call__(self, step: int) -> Batch:
        with self._lock:
            while self._starts[-1] <= step:
                self._starts.append(self._starts[-1] + len(self._epoch(len(self._starts) - 1)))
            epoch = bisect.bisect(self._starts, step) - 1
            rows = self._epoch(epoch)[step - self._starts[epoch]]
        return {"rows": rows, "person": self.person[rows]}

    def _dealt(self, epoch: int) -> np.ndarray:
        rng, size = np.random.default_rng([self.seed, epoch]), self.images
        decks = [
            rng.permutation(rows) if len(rows) >= size else rng.choice(rows, size)
            for rows in self.rows_of
        ]
        hands = np.array([len(deck) // size for deck in decks])
        firsts = np.cumsum([0, *map(len, decks)])
        batches = []
        while len(holding := np.flatnonzero(hands)) >= self.people:
            chosen = rng.choice(holding, self.people, replace=False)
            hands[chosen] -= 1
            batches.append(firsts[chosen] + size * hands[chosen])
        places = np.array(batches)[..., None] + np.arange(size)
        return np.concatenate(decks)[places].reshape(len(batches), -1).astype(np.int32)


class AcrossCameras(PKSampler):
    """Each person's images come from as many of their cameras as can be."""

    def __init__(
        self,
        person: np.ndarray,
        camera: np.ndarray,
        people_per_batch: int,
        images_per_person: int,
        seed: int,
    ) -> None:
        super().__init__(person, people_per_batch, images_per_person, seed)
        self.camera = camera

    def _images(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cameras = [
            rng.permutation(rows[self.camera[rows] == c])
            for c in rng.permutation(np.unique(self.camera[rows]))
        ]
        in_turn = np.argsort(
            np.concatenate([np.arange(len(own)) for own in cameras]), kind="stable"
        )
        return np.resize(np.concatenate(cameras)[in_turn], self.images)


class AcrossTracks(PKSampler):
    """Each person's images come from as many of their tracks as can be, long or short alike.

    Those that must share a track come from different parts of it. An epoch is a pass over tracks.
    """

    def __init__(
        self,
        person: np.ndarray,
        track: np.ndarray,
        people_per_batch: int,
        images_per_person: int,
        seed: int,
    ) -> None:
        super().__init__(person, people_per_batch, images_per_person, seed)
        self.frames = Frames.of(track)
        self.batches_per_epoch = len(self.frames.sizes) / (people_per_batch * images_per_person)

    def _images(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        drawn = super()._images(np.unique(self.frames.track[rows]), rng)
        tracks, counts = np.unique(drawn, return_counts=True)
        clips = [self.frames.clips(tracks[counts == n], n, rng) for n in np.unique(counts)]
        return np.concatenate(clips, axis=None)


SAMPLERS: dict[str, Callable[..., Any]] = {
    "people": PKSampler,
    "images": RandomImages,
    "identity_epochs": IdentityEpochs,
    "across_cameras": AcrossCameras,
    "tracks": AcrossTracks,
}


class Checked:
    """A sampler that a config names. Its rows are checked, as JAX would clamp any out of range."""

    def __init__(self, part: Part, **offered: Any) -> None:
        self._label, self._count = part.label, len(offered["person"])
        self._sampler = part(**offered)
        self.batch_size = len(self._rows(0))
        usual = self._count / max(self.batch_size, 1)
        self.batches_per_epoch = float(getattr(self._sampler, "batches_per_epoch", usual))
        if not np.array_equal(self(0), self(0)):
            raise UserError(
                f"{self._label} gives other rows when asked again for a step, so a run could not "
                "resume. Draw from np.random.default_rng([seed, step])."
            )

    def __call__(self, step: int) -> np.ndarray:
        rows = self._rows(step)
        fits = rows.shape == (self.batch_size,) and rows.dtype.kind in "iu" and len(rows)
        if not (fits and 0 <= rows.min() <= rows.max() < self._count):
            raise UserError(
                f"{self._label} must give as many rows at every step, each a whole number from 0 "
                f"to {self._count - 1}. At step {step} it did not."
            )
        return rows.astype(np.int32)

    def _rows(self, step: int) -> np.ndarray:
        drawn = self._sampler(step)
        return np.asarray(drawn["rows"] if isinstance(drawn, dict) else drawn)


class CrossCameraPairs(PKSampler):
    """Two images of each person, from two cameras if possible. A probe goes first."""

    def __init__(
        self, person: np.ndarray, camera: np.ndarray, is_probe: np.ndarray, people: int, seed: int
    ) -> None:
        super().__init__(person, people, 2, seed)
        self.camera, self.is_probe = camera, is_probe

    def _images(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows = rng.permutation(rows)
        elsewhere = rows[self.camera[rows] != self.camera[rows[0]]]
        pair = np.array([rows[0], elsewhere[0] if len(elsewhere) else rows[-1]])
        return pair[np.argsort(~self.is_probe[pair], kind="stable")]


class CameraSequences:
    """The fusion paper's sequences: one random image from each camera that saw a person.

    Column 0 of `rows` is the positive, from a camera left out at random. The views follow in the
    order of their camera numbers, and `mask` [batch, steps] is False on the padding after them.
    """

    def __init__(self, person: np.ndarray, camera: np.ndarray, batch_size: int, seed: int) -> None:
        self.batch_size, self.seed = batch_size, seed
        self.order = np.lexsort((camera, person))
        counts = np.zeros((person.max() + 1, camera.max() + 1), np.int64)
        np.add.at(counts, (person, camera), 1)
        firsts = counts.cumsum().reshape(counts.shape) - counts
        usable = (counts > 0).sum(1) > 1
        if usable.sum() < 2:
            raise UserError(
                "The GRU trains on people seen by two cameras or more, and needs at least 2 such "
                f"training people; the data has {usable.sum()}. Add some, or leave the GRUs out, "
                "as with --config.eval.methods=single,mean."
            )
        seen_first = np.argsort(counts[usable] == 0, axis=1, kind="stable")
        self.cameras = (counts[usable] > 0).sum(1)
        seen_first = seen_first[:, : self.cameras.max()]
        self.counts = np.take_along_axis(counts[usable], seen_first, 1)
        self.firsts = np.take_along_axis(firsts[usable], seen_first, 1)

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        person = np.resize(rng.permutation(len(self.cameras)), self.batch_size)
        cameras = self.cameras[person, None]
        left_out = rng.integers(cameras)
        steps = np.arange(self.counts.shape[1] - 1)
        mask = steps < cameras - 1
        slots = np.hstack([left_out, np.where(mask, steps + (steps >= left_out), 0)])
        cells = person[:, None], slots
        rows = self.order[self.firsts[cells] + rng.integers(self.counts[cells])]
        return {"rows": rows.astype(np.int32), "person": person.astype(np.int32), "mask": mask}
