"""Adds to a gallery folder, lists it, erases from it, and opens it for searching."""

import itertools
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import filelock
import numpy as np

from reid_jax import files, times
from reid_jax.errors import UserError, check_choice, listed
from reid_jax.features import Crops, FeatureSet
from reid_jax.labels import label
from reid_jax.matching.distances import blocks
from reid_jax.onnx.model import INT8, int8_beside
from reid_jax.progress import note
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.known_pairs import KnownPairs, known_pairs
from reid_jax.retrieval.log import Log
from reid_jax.retrieval.search import Time
from reid_jax.retrieval.sightings import Sighting, sightings
from reid_jax.retrieval.store import index
from reid_jax.retrieval.store.catalogue import Catalogue, Entry
from reid_jax.retrieval.store.sources import Source

if TYPE_CHECKING:
    from reid_jax.retrieval.embedder import Embedded, Embedder
    from reid_jax.retrieval.run import Run

LOG = "console.sqlite"
PRECISIONS = ("float32", "int8")
CROPS_PER_COMMIT = 4096  # What an interrupted `add` has to do again.


class Added(NamedTuple):
    source: str
    gallery: int
    train: int
    already_there: int
    notes: tuple[str, ...]


class StoredGallery:
    def __init__(self, folder: files.PathLike) -> None:
        if files.is_remote(folder):
            raise UserError(f"{folder} is in a bucket. Keep a gallery in a local folder.")
        self.folder = Path(files.absolute(folder))
        self.catalogue = Catalogue(self.folder)

    @property
    def model(self) -> "Run":
        """The gallery's own copy of the model that made its vectors."""
        self._index()  # It waits for a change of model that is under way.
        return self._own_model()

    def add(
        self,
        *sources: files.PathLike,
        model: "Run | files.PathLike | None" = None,
        as_gallery: bool = False,
        skip_bad_images: bool = False,
        precision: str | None = None,
    ) -> Sequence[Added]:
        """Add folders, CSV files or feature files. Crops that are already there are passed over."""
        read = [Source(source, as_gallery, skip_bad_images) for source in sources]
        if not self.catalogue.exists():
            self._check_new()
        run = self._model_to_add(read, model, precision)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock():
            if not self.catalogue.exists():
                self.catalogue.create()
            if run:
                self._check_made(run.embedder.fingerprint, f"The model {run.name}")
                self._keep_model(run)
                self.catalogue.set_facts(model=run.embedder.fingerprint)
            added = [self._add(source, run) for source in read]
            index.update(self.folder, self.catalogue)
        return added

    def list(self, train: bool = False) -> Sequence[Entry]:
        """Return the searchable crops, or those of the training people, as they were added."""
        return self.catalogue.entries("split = ?", "train" if train else "gallery")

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
        wanted: dict[str, Collection[str]] = {
            "camera": [label(str(each)) for each in _several(camera)],
            "source": [str(files.absolute(each)) for each in _several(source)],
            "track": [label(str(each)) for each in _several(track)],
            "id": _several(id),
        }
        if before is None and not any(wanted.values()):
            raise UserError("Say what to remove: --before, --camera, --source, --track or --id.")
        moment = None if before is None else times.typed(before, "before")
        self.catalogue.check_exists()
        with self._lock():
            if not (chosen := self._chosen(wanted, moment)):
                return 0
            # The catalogue goes last, so that after a kill the same command finishes the job.
            faults = self._erase_from_logs(chosen)
            index.erase(self.folder)
            self.catalogue.delete(chosen)
            index.update(self.folder, self.catalogue)
        if faults:
            raise UserError(
                f"The crops are erased, but copies may remain in {listed(faults)}. Delete that log."
            )
        return len(chosen)

    def embed(
        self, model: "Run | files.PathLike | None" = None, precision: str | None = None
    ) -> int:
        """Embed every crop again with another model or precision, and return how many there are."""
        self.catalogue.check_exists()
        precision = precision or ("int8" if (self._model_folder / INT8).exists() else "float32")
        check_choice("precision", precision, PRECISIONS)
        run = (self.model if model is None else _run(model)).with_int8(None)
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
            vectors = _embedded(run.embedder, self._pictures(entries), cameras).features
            if unseen.any() and (exact := run.embedder_for("train")) is not run.embedder:
                own = list(itertools.compress(entries, unseen))
                vectors[unseen] = _embedded(exact, self._pictures(own), cameras[unseen]).features
            if unseen.any():
                train = Crops(vectors, cameras, people)[unseen]
                unseen[unseen] = run.unseen(FeatureSet({"train": train}))
            self._keep_model(run)
            index.erase(self.folder)
            self.catalogue.replace_vectors(vectors, unseen, run.embedder.fingerprint)
            for other in set(self.folder.glob("model-*")) - {self._model_folder}:
                shutil.rmtree(other)
            index.update(self.folder, self.catalogue)
        return len(entries)

    def open(
        self, model: "Run | None" = None, false_match_rate: float = FALSE_MATCH_RATE
    ) -> Gallery:
        """Return the gallery as it is now, ready to search. A model brings its GRUs."""
        current = self._index()
        if not len(current.searched["id"]):
            raise UserError(f"{self.folder} has no crops to search. Add some.")
        if model and "backbone" in model.stages and model.embedder.fingerprint != current.model:
            if self.in_its_precision(model) is not model:
                raise UserError(f"{self.folder} is in int8. Search with its own `.model`.")
            raise self._another_model(f"The model {model.name}")
        learned = model.learned() if model else {}
        options = {"false_match_rate": false_match_rate, "pictures": self.catalogue}
        return current.gallery(learned=learned, **options)

    def in_its_precision(self, model: "Run") -> "Run":
        """Return the model in int8 if that is how it made this gallery's vectors."""
        return model.with_int8_at(files.absolute(self._model_folder / INT8))

    def people(self) -> Sequence[Sequence[Sighting]]:
        """Group the searchable crops into people, and return each one's sightings in time order."""
        crops, ids, sources = self.catalogue.searchable()
        return sightings(crops, ids, sources, self._logs())

    def known_pairs(self, crops: Crops, ids: np.ndarray) -> KnownPairs:
        """Return the console's confirmations and rejections, as rows of some of its crops."""
        return known_pairs(self._logs(), crops, ids)

    def log(self, path: str | None = None) -> Log:
        """Open the console's log. One that lies elsewhere is noted, so that `remove` finds it."""
        log = Log(os.path.abspath(path or self.folder / LOG))
        if log.path not in self._logs():
            self.catalogue.set_facts(logs=[*self.catalogue.fact("logs", []), log.path])
        return log

    @property
    def _model_folder(self) -> Path:
        return self.folder / f"model-{self.catalogue.fact('model')}"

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
        except (OSError, UserError):
            if not latest:
                raise
            note("The newest crops are left out until `reid-jax gallery add` has finished.")
            return latest

    def _own_model(self) -> "Run":
        if not self._model_folder.exists():
            raise UserError(
                f"{self.folder} was made from feature files, and holds no model. Give the one that "
                "made them as --model. Another extractor's features are searched from Python."
            )
        return _run(self._model_folder)

    def _chosen(self, wanted: dict[str, Collection[str]], before: float | None) -> Sequence[Entry]:
        chosen = self.catalogue.entries()
        for column, values in wanted.items():
            found = {value: self.catalogue.ids_with(column, value) for value in values}
            if unknown := [value for value, ids in found.items() if not ids]:
                raise UserError(
                    f"{self.folder} has no {column} {listed(unknown)}, so nothing was removed. "
                    "`reid-jax gallery list` shows what it has."
                )
            ids = set().union(*found.values())
            chosen = [entry for entry in chosen if not values or entry.id in ids]
        if before is None:
            return chosen
        time = np.array([entry.time for entry in chosen], float)
        if kept := (~times.comparable(time, before)).sum():
            note(f"Kept {kept:,} crops with no time like {times.shown(before)}.")
        return list(itertools.compress(chosen, times.within(time, before=before)))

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

    def _model_to_add(
        self, sources: Sequence[Source], model: "Run | files.PathLike | None", precision: str | None
    ) -> "Run | None":
        """Return what embeds the images. Feature files alone may have no model."""
        check_choice("precision", precision or "float32", PRECISIONS)
        images = [source for source in sources if not source.features]
        exists = self.catalogue.exists()
        is_begun = exists and bool(self.catalogue.query("SELECT 1 FROM crops LIMIT 1"))
        run = None
        if model is None and exists and self._model_folder.exists():
            # Feature files need it only to tell which training people it saw.
            if images or precision or any("train" in source.splits for source in sources):
                run = self._own_model()
        elif is_begun and (model is not None or images):
            run = self._own_model() if model is None else self.in_its_precision(_run(model))
        elif model is not None or images:
            run = _run(model)
            for source in sources:
                run = run.as_used_for(source.name) if source.features else run
        elif in_int8 := [source.name for source in sources if int8_beside(source.name).exists()]:
            raise UserError(
                f"{in_int8[0]} was made in int8, which the gallery must keep for its queries. Give "
                "the model that made it as --model."
            )
        if run and images and precision == "int8" and not (is_begun or run.int8):
            run = run.calibrated(*images[0].sample())
        if precision and precision != ("int8" if run and run.int8 else "float32"):
            raise UserError(
                f"The vectors for {self.folder} are not in {precision}. Leave --precision out, "
                f"and then run: reid-jax gallery embed {self.folder} --precision {precision}"
            )
        return run

    def _check_new(self) -> None:
        # Another `add` may have been killed while making the catalogue, or have just made it.
        others = {*self.folder.glob("[!.]*")} - {*self.folder.glob("gallery.partial*")}
        if self.folder.is_file() or (others and not self.catalogue.exists()):
            raise UserError(f"{self.folder} is neither a gallery nor empty. Choose another folder.")

    def _check_made(self, fingerprint: str, what: str, width: int = 0) -> None:
        model, own_width = map(self.catalogue.fact, ("model", "width"))
        same = model == fingerprint and width in (0, own_width)
        if not same and self.catalogue.query("SELECT 1 FROM crops LIMIT 1"):
            raise self._another_model(what)

    def _another_model(self, what: str) -> UserError:
        return UserError(
            f"{what} does not go with the vectors in {self.folder}, which another model made. "
            f"To change its model: reid-jax gallery embed {self.folder} --model MODEL"
        )

    def _keep_model(self, run: "Run") -> None:
        """Copy the model in, so that the gallery outlasts the run that trained it."""
        folder = self.folder / f"model-{run.embedder.fingerprint}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            run.save(files.absolute(partial))
            partial.rename(folder)

    def _add(self, source: Source, run: "Run | None") -> Added:
        if features := source.features:
            self._check_made(features.model, features.name, features["gallery"].features.shape[1])
            if run:
                run.check_made(features)
        counts, known = {"gallery": 0, "train": 0}, 0
        for split, crops in source.splits.items():
            ids = crop_ids(crops)
            is_known = self.catalogue.known(ids.tolist(), split)
            self.catalogue.note_source(ids[is_known].tolist(), source.name)
            new, known = np.flatnonzero(~is_known), known + int(is_known.sum())
            # Whether the model saw a training person depends on all of their crops.
            for block in blocks(len(new), 1, len(new) if split == "train" else CROPS_PER_COMMIT):
                rows = new[block]
                counts[split] += self._insert(source, split, crops[rows], ids[rows], run)
        return Added(source.name, counts["gallery"], counts["train"], known, tuple(source.notes))

    def _insert(
        self, source: Source, split: str, crops: Crops, ids: np.ndarray, run: "Run | None"
    ) -> int:
        """Return how many crops were taken."""
        pictures = source.pictures(crops)
        if source.features:
            model = source.features.model
        else:
            assert run
            embedder, model = run.embedder_for(split), run.embedder.fingerprint
            features, good = _embedded(
                embedder, lambda row: pictures[row] or b"", crops.camera, True
            )
            crops = source.without_bad(crops, good).with_features(features)
            ids, pictures = ids[good], list(itertools.compress(pictures, good))
            if not len(crops):
                return 0
        held_out = unseen = np.zeros(len(crops), bool) if crops.held_out is None else crops.held_out
        if split == "train" and run:
            unseen = run.unseen(FeatureSet({"train": crops}))
        columns: dict[str, Any] = {
            "source": source.name,
            "split": split,
            "time": np.nan,
            **crops.columns(),
        }
        columns |= {"id": ids, "held_out": held_out, "unseen": unseen}
        cells = (np.broadcast_to(columns.get(n, ""), len(ids)).tolist() for n in Entry._fields)
        self.catalogue.insert(list(map(Entry, *cells)), crops.features, pictures, model)
        return len(ids)


def _run(model: "Run | files.PathLike | None") -> "Run":
    from reid_jax.retrieval.run import Run  # Listing and removing need no JAX.

    return model if isinstance(model, Run) else Run.load(model)


def _embedded(
    embedder: "Embedder",
    picture: Callable[[int], bytes],
    cameras: np.ndarray,
    skip_bad: bool = False,
) -> "Embedded":
    from reid_jax import devices

    devices.cache_compiled_code()
    return embedder.embed_files(picture, len(cameras), skip_bad, cameras)


def _several(values: Any) -> Collection[Any]:
    return [values] if isinstance(values, str | int | os.PathLike) else values
