"""Adds to a gallery folder, lists it, erases from it, and opens it for searching."""

from __future__ import annotations  # So that `inspect.signature` works on a public class.

import itertools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import numpy as np

from reid_jax import files, times
from reid_jax.errors import UserError, check_choice, listed
from reid_jax.features import Crops, FeatureSet
from reid_jax.footage import mot
from reid_jax.progress import note
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.known_pairs import KnownPairs, known_pairs
from reid_jax.retrieval.log import Log
from reid_jax.retrieval.origins import Origins
from reid_jax.retrieval.search import Time
from reid_jax.retrieval.sightings import Sighting, sightings
from reid_jax.retrieval.store import index, videos
from reid_jax.retrieval.store.adding import Added, add_crops, embedded
from reid_jax.retrieval.store.catalogue import Catalogue, Entry, columns
from reid_jax.retrieval.store.erasing import Erasure
from reid_jax.retrieval.store.own_models import PRECISIONS, OwnModels, loaded
from reid_jax.retrieval.store.selection import select
from reid_jax.retrieval.store.sources import read_sources

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Named
    from reid_jax.retrieval.run import Run

LOG = "console.sqlite"


class EmptyGallery(UserError):
    """It has no crops to search."""


class StoredGallery:
    def __init__(self, folder: files.PathLike) -> None:
        if files.is_remote(folder):
            raise UserError(f"{folder} is in a bucket. Keep a gallery in a local folder.")
        self.folder = Path(files.absolute(folder))
        self.catalogue = Catalogue(self.folder)
        self.own, self.videos = OwnModels(self.catalogue), videos.Videos(self.catalogue)

    @property
    def model(self) -> Run:
        """The gallery's own copy of the model that made its vectors."""
        self._index()  # It waits for a change of model that is under way.
        return self.own.model()

    def add(
        self,
        *sources: files.PathLike,
        model: Run | files.PathLike | None = None,
        as_gallery: bool = False,
        skip_bad_images: bool = False,
        precision: str | None = None,
        camera: str | None = None,
        start: Time | None = None,
        detector: Named | None = None,
        detector_size: int | None = None,
        report: Callable[[Added], None] = lambda added: None,
    ) -> Sequence[Added]:
        """Add videos, folders, CSV files or feature files. What is already there is passed over.

        `report` is told of each as it is done. A video that cannot be read has its `fault`.
        """
        read, clips = read_sources(sources, as_gallery, skip_bad_images, camera, start, detector)
        if not self.catalogue.exists():
            self._check_new()
        needs_detector = not all(clip.boxes for clip in clips) or detector_size is not None
        finder = self.own.detector(detector, detector_size) if needs_detector else None
        run = self.own.model_to_add(read, bool(clips), model, precision)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock():
            if not self.catalogue.exists():
                self.catalogue.create()
            if run:
                self.own.check_made(run.embedder.fingerprint, f"The model {run.name}")
                self.own.keep(run)
                self.catalogue.set_facts(model=run.embedder.fingerprint)
            added = []
            for source in read:
                self.own.check_features(source.features, run)
                added.append(add_crops(self.catalogue, source, run))
                report(added[-1])
            if finder:
                self.own.keep_detector(finder)
            for clip in clips:
                from reid_jax.retrieval.store import adding_videos  # SciPy is slow to import.

                assert run
                added.append(adding_videos.add_video(self.catalogue, clip, finder, run.embedder))
                report(added[-1])
            index.update(self.folder, self.catalogue)
        return added

    def list(
        self,
        train: bool = False,
        *,
        source: files.PathLike | None = None,
        camera: str | None = None,
    ) -> Sequence[Entry]:
        """Return the searchable crops, or those of the training people, as they were added."""
        entries = self.catalogue.entries("split = ?", "train" if train else "gallery")
        return select(self.catalogue, entries, camera=camera, source=source).crops

    def mot(self, *, source: files.PathLike | None = None, camera: str | None = None) -> str:
        """Return every box of one video, as MOTChallenge text."""
        found = select(self.catalogue, [], camera=camera, source=source).videos
        if source and len(found) > 1 and (same := self.videos.of_file(source)):
            found = [same]  # Other recordings have had its name.
        if len(found) != 1:
            known = listed(video.path for video in found or self.videos.find()) or "none"
            raise UserError(
                f"mot is for one video. Choose with --source from {self.folder}'s: {known}."
            )
        return mot.text(self.videos.tracks(found[0]))

    def remove(
        self,
        *,
        before: Time | None = None,
        camera: str | Collection[str] = (),
        source: files.PathLike | Collection[files.PathLike] = (),
        track: str | Collection[str] = (),
        id: str | Collection[str] = (),
    ) -> int:
        """Erase the crops that meet every condition given, and return how many there were."""
        conditions = {"camera": camera, "source": source, "track": track, "id": id}
        if before is None and not any(each or each == 0 for each in conditions.values()):
            raise UserError("Say what to remove: --before, --camera, --source, --track or --id.")
        moment = None if before is None else times.typed(before, "before")
        self.catalogue.check_exists()
        with self._lock():
            named = select(self.catalogue, self.catalogue.entries(), **conditions)
            if not (erasure := Erasure.of(named, moment)):
                return 0
            # The catalogue goes last, so that after a kill the same command finishes the job.
            faults = self._erase_from_logs(erasure.crops)
            index.erase(self.folder)
            with self.catalogue.transaction() as database:
                erasure.apply(database)
            index.update(self.folder, self.catalogue)
        if faults:
            raise UserError(
                f"The crops are erased, but copies may remain in {listed(faults)}. Delete that log."
            )
        return len(erasure.crops)

    def embed(self, model: Run | files.PathLike | None = None, precision: str | None = None) -> int:
        """Embed every crop again with another model or precision, and return how many there are."""
        self.catalogue.check_exists()
        precision = precision or self.own.precision
        check_choice("precision", precision, PRECISIONS)
        run = (self.model if model is None else loaded(model)).with_int8(None)
        with self._lock():
            entries = self.catalogue.entries()
            without = self.catalogue.entries("checksum NOT IN (SELECT checksum FROM pictures)")
            if bare := {entry.source for entry in without}:
                raise UserError(
                    f"{self.folder} has no pictures for the crops of {listed(sorted(bare))}. "
                    "Remove them with --source, and add their images."
                )
            if precision == "int8":
                run = run.calibrated(self._pictures(entries), len(entries))
            unseen = np.array([entry.split == "train" for entry in entries], bool)
            cameras, people = (
                np.array([(e.camera, e.person) for e in entries], str).reshape(-1, 2).T
            )
            vectors = embedded(run.embedder, self._pictures(entries), cameras).features
            if unseen.any() and (exact := run.embedder_for("train")) is not run.embedder:
                own = list(itertools.compress(entries, unseen))
                vectors[unseen] = embedded(exact, self._pictures(own), cameras[unseen]).features
            if unseen.any():
                train = Crops(vectors, cameras, people)[unseen]
                unseen[unseen] = run.unseen(FeatureSet({"train": train}))
            self.own.keep(run)
            index.erase(self.folder)
            self.catalogue.replace_vectors(vectors, unseen, run.embedder.fingerprint)
            self.own.drop_the_rest()
            index.update(self.folder, self.catalogue)
        return len(entries)

    def open(self, model: Run | None = None, false_match_rate: float = FALSE_MATCH_RATE) -> Gallery:
        """Return the gallery as it is now, ready to search. A model brings its GRUs."""
        current = self._index()
        if not len(current.searched["id"]):
            raise EmptyGallery(f"{self.folder} has no crops to search. Add some.")
        if model and "backbone" in model.stages and model.embedder.fingerprint != current.model:
            if self.own.in_its_precision(model) is not model:
                raise UserError(f"{self.folder} is in int8. Search with its own `.model`.")
            raise self.own.another_model(f"The model {model.name}")
        learned = model.learned() if model else {}
        options = {"false_match_rate": false_match_rate, "pictures": self.catalogue}
        return current.gallery(learned=learned, **options)

    def people(self) -> Sequence[Sequence[Sighting]]:
        """Group the searchable crops into people, and return each one's sightings in time order."""
        entries, vectors = self.catalogue.searchable()
        arrays = columns(entries) | {"features": vectors}
        return sightings(index.crops_of(arrays), arrays["id"], Origins.of(arrays), self._logs())

    def known_pairs(self, crops: Crops, ids: np.ndarray) -> KnownPairs:
        """Return the console's confirmations and rejections, as rows of some of its crops."""
        return known_pairs(self._logs(), crops, ids)

    def log(self, path: str | None = None) -> Log:
        """Open the console's log. One that lies elsewhere is noted, so that `remove` finds it."""
        log = Log(os.path.abspath(path or self.folder / LOG))
        if log.path not in self._logs():
            self.catalogue.set_facts(logs=[*self.catalogue.fact("logs", []), log.path])
        return log

    def _logs(self) -> tuple[str, ...]:
        return str(self.folder / LOG), *self.catalogue.fact("logs", [])

    def _lock(self) -> filelock.BaseFileLock:
        """It keeps other writers waiting, and ends with the process, however that dies."""
        return filelock.FileLock(self.folder / files.LOCK)

    def _index(self) -> index.Index:
        latest = index.latest(self.folder)
        last_crop = self.catalogue.last_crop()
        if latest and latest.last_crop == last_crop:
            return latest
        try:
            with self._lock().acquire(0 if latest else -1):
                return index.update(self.folder, self.catalogue)
        except OSError, UserError:
            if not latest:
                raise
            note("The newest crops are left out until `reid-jax gallery add` has finished.")
            return latest

    def _erase_from_logs(self, entries: Sequence[Entry]) -> Sequence[str]:
        """Return what is wrong with each log that could not be cleared."""
        faults = []
        for log in filter(os.path.exists, self._logs()):
            try:
                Log(log).erase({e.id for e in entries}, {e.checksum for e in entries})
            except UserError as error:
                faults.append(f"{log} ({error.__cause__ or error})")
        return faults

    def _pictures(self, entries: Sequence[Entry]) -> Callable[[int], bytes]:
        return lambda row: self.catalogue.picture(entries[row].checksum) or b""

    def _check_new(self) -> None:
        # Another `add` may have been killed while making the catalogue, or have just made it.
        others = {*self.folder.glob("[!.]*")} - {*self.folder.glob("gallery.partial*")}
        if self.folder.is_file() or (others and not self.catalogue.exists()):
            raise UserError(f"{self.folder} is neither a gallery nor empty. Choose another folder.")
