"""What a stored gallery is searched through: memory-mapped arrays, made from its catalogue.

Arrays may join a folder of them, but none is ever changed, and it can always be made again.
"""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reid_jax.errors import UserError
from reid_jax.features import Crops
from reid_jax.labels import codes
from reid_jax.matching.methods import METHODS
from reid_jax.matching.rank import refiner
from reid_jax.matching.travel import has_times
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.once import Arrays
from reid_jax.retrieval.origins import Origins
from reid_jax.retrieval.rankers import refinement_name
from reid_jax.retrieval.store.catalogue import Catalogue, columns

PREFIX = "index-3-"  # Raise the number when the arrays, or how they are made, change.
# New crops are linked in under the old whitening and thresholds until the gallery has grown by this
# share. Below the size, starting afresh takes only a moment.
REFIT_GROWTH, ALWAYS_REFIT = 0.2, 2_000
NAMES = "names.txt"  # Of the arrays in a folder.


# What reading an index raises if a writer has just replaced it, or a power cut has spoiled it.
UNREADABLE = (FileNotFoundError, EOFError, ValueError)


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.searched, self.train, facts = (
            _load(folder / n) for n in ("gallery", "train", "facts")
        )
        self.model, self.last_crop = str(facts["model"]), int(facts["last_crop"])
        self.fitted = int(facts["fitted"])  # The gallery's size when it was last refined afresh.

    def gallery(self, **options: Any) -> Gallery:
        people = crops_of(self.train)
        train, unseen = people[~self.train["held_out"]], people[self.train["unseen"]]
        crops, ids = crops_of(self.searched), self.searched["id"]
        options |= {"ids": ids, "origins": Origins.of(self.searched), "keep": self.keep}
        return Gallery(crops, train=train, held_out=unseen, **options)

    def keep(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        with contextlib.suppress(*UNREADABLE):
            return _load(self.folder / name)
        shutil.rmtree(self.folder / name, ignore_errors=True)
        arrays = make()
        with contextlib.suppress(OSError):  # A search works where it may not write.
            _save(self.folder / name, arrays)
        return arrays


def latest(gallery: Path) -> Index | None:
    found = []
    for folder in gallery.glob(f"{PREFIX}*"):
        with contextlib.suppress(*UNREADABLE):
            found.append(Index(folder))
    return max(found, key=lambda index: index.last_crop, default=None)


def erase(gallery: Path, but: Index | None = None) -> None:
    """Remove the indexes, and what a killed process left of one."""
    for folder in set(gallery.glob("index-*")) - {but.folder if but else None}:
        folder.rename(folder.with_name(f".{folder.name}"))  # So that none is ever half there.
    for folder in gallery.glob(".index-*"):
        shutil.rmtree(folder)


def update(gallery: Path, catalogue: Catalogue) -> Index:
    """Bring the index up to date, from the last one if there is one. Hold the gallery's lock."""
    old = latest(gallery)
    erase(gallery, but=old)
    if old and old.last_crop == catalogue.last_crop():
        return old
    folder = gallery / f"{PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        with _whole(folder) as partial:
            _build(partial, catalogue, old)
    except OSError as error:
        raise UserError(
            f"Cannot write {folder} ({error.strerror or error}). The change itself is stored. "
            "Free some space, and the next search will finish it."
        ) from error
    erase(gallery, but=(new := Index(folder)))
    return new


def _build(folder: Path, catalogue: Catalogue, old: Index | None) -> None:
    since = old.last_crop if old else 0
    added, train = (_read(catalogue, split, since) for split in ("gallery", "train"))
    searched, rows = _by_camera([old.searched, added] if old else [added])
    if old:
        train = {name: np.concatenate([old.train[name], train[name]]) for name in train}
    if old and not ALWAYS_REFIT < len(rows) <= (1 + REFIT_GROWTH) * old.fitted:
        old = None
    if old and _extends_a_track(old.searched, added):
        old = None
    facts = {"model": catalogue.fact("model", ""), "last_crop": catalogue.last_crop()}
    _save(folder / "facts", facts | {"fitted": old.fitted if old else len(rows)})
    _save(folder / "gallery", searched)
    _save(folder / "train", train)
    if len(rows):
        index = Index(folder)
        gallery = index.gallery()
        if old:
            _carry_over(old.gallery(), gallery, index, rows)
        for name in gallery.default_methods:
            gallery.prepare(name)


def _extends_a_track(old: Arrays, new: Arrays) -> bool:
    def tracks(crops: Arrays) -> set[tuple[str, ...]]:
        rows = crops["track"] != ""
        return set(zip(*(crops[name][rows].tolist() for name in ("source", "camera", "track"))))

    return not tracks(new).isdisjoint(tracks(old))


def _carry_over(before: Gallery, now: Gallery, index: Index, rows: np.ndarray) -> None:
    """Link in the new crops, and calibrate against them alone. `rows` has the old ones first."""
    old = now.tracks.of_crop[rows[before.tracks.shown]]
    names = ["adaptive", "adaptive_time"][: 1 + has_times(before.pooled)]
    for name in names if now.default_method == "adaptive" else ():
        method, refined = METHODS[name], before.rankers.ranker(name).refined
        assert refined
        refined = refined._replace(centring=refined.centring.grown(now.pooled, old))
        refined = refiner(method, now.train).extend(refined, now.pooled.anonymous(), old)
        _save(index.folder / refinement_name(method), refined.arrays())
    if (earlier := before.thresholds()) and (thresholds := now.thresholds()):
        for name in set(now.default_methods) & set(before.default_methods):
            thresholds.carry_over(name, earlier, old)


def _read(catalogue: Catalogue, split: str, since: int) -> Arrays:
    where = "number > ? AND split = ?", since, split
    arrays = columns(catalogue.entries(*where))
    del arrays["split"]
    return {"features": catalogue.vectors(*where), **arrays}


def _by_camera(parts: list[Arrays]) -> tuple[Arrays, np.ndarray]:
    """Join crops in the order that rankers want, with one copy. Return where each went too."""
    camera = codes(np.concatenate([part["camera"] for part in parts]))
    rows = np.argsort(np.argsort(camera, kind="stable"))
    joined = {}
    for name, first in parts[0].items():
        kind = np.result_type(*(part[name] for part in parts))
        joined[name] = np.empty((len(rows), *first.shape[1:]), kind)
        for part, own in zip(parts, np.split(rows, [len(first)])):
            joined[name][own] = part[name]
    return joined, rows


def crops_of(arrays: Arrays) -> Crops:
    known = {
        n: arrays[n] for n in ("track", "path", "person", "checksum") if (arrays[n] != "").any()
    }
    time = arrays["time"] if np.isfinite(arrays["time"]).any() else None
    return Crops(arrays["features"], arrays["camera"], time=time, **known)


def _load(folder: Path) -> Arrays:
    names = (folder / NAMES).read_text().split()
    if not names:
        raise EOFError(folder / NAMES)
    return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}


def _save(folder: Path, arrays: dict[str, Any]) -> None:
    with _whole(folder) as partial:
        for name, array in arrays.items():
            np.save(partial / name, array)
        (partial / NAMES).write_text(" ".join(arrays))


@contextlib.contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """Give a private folder that becomes `folder` once it is whole."""
    partial = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    try:
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
