"""What a stored gallery is searched through: memory-mapped arrays, made from its catalogue.

A folder of them is named after the last crop that it holds. Arrays may join it, but none is ever
changed, and it can always be made again.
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
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.once import Arrays
from reid_jax.retrieval.rankers import refinement_name
from reid_jax.retrieval.store.catalogue import Catalogue, Entry
from reid_jax.retrieval.thresholds import TABLES

PREFIX = "index-1-"  # Raise the number when the arrays, or how they are made, change.
# New crops are linked in under the old whitening and thresholds until the gallery has grown by this
# share. Below the size, starting afresh takes only a moment.
REFIT_GROWTH, ALWAYS_REFIT = 0.2, 2_000
COLUMNS = ("id", "camera", "time", "track", "path", "person", "checksum", "held_out", "unseen")


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.searched, self.train = (_load(folder / split) for split in ("gallery", "train"))

    def gallery(self, **options: Any) -> Gallery:
        train, unseen = (
            _crops(self.train)[rows] for rows in (~self.train["held_out"], self.train["unseen"])
        )
        crops, ids = _crops(self.searched), self.searched["id"]
        return Gallery(crops, train=train, held_out=unseen, ids=ids, keep=self.keep, **options)

    def keep(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        with contextlib.suppress(FileNotFoundError):
            return _load(self.folder / name)
        arrays = make()
        with contextlib.suppress(OSError):  # A search works where it may not write.
            _save(self.folder / name, arrays)
        return arrays


def latest(gallery: Path) -> Path | None:
    return max(gallery.glob(f"{PREFIX}*"), key=_last_crop, default=None)


def is_current(index: Path | None, catalogue: Catalogue) -> bool:
    return index is not None and _last_crop(index) == _last_number(catalogue)


def erase(gallery: Path, but: Path | None = None) -> None:
    """Remove the indexes, and what a killed process left of one."""
    for folder in set(gallery.glob("index-*")) - {but}:
        folder.rename(folder.with_name(f".{folder.name}"))  # So that none is ever half there.
    for folder in gallery.glob(".index-*"):
        shutil.rmtree(folder)


def update(gallery: Path, catalogue: Catalogue) -> None:
    """Bring the index up to date, from the last one if there is one. Hold the gallery's lock."""
    old = latest(gallery)
    erase(gallery, but=old)
    if is_current(old, catalogue):
        return
    folder = gallery / f"{PREFIX}{_last_number(catalogue)}-{uuid.uuid4().hex[:8]}"
    try:
        with _whole(folder) as partial:
            _build(partial, catalogue, Index(old) if old else None)
    except OSError as error:
        raise UserError(
            f"Cannot write {folder} ({error.strerror or error}). The crops are stored. "
            "Free some space, and run the same command again."
        ) from error
    erase(gallery, but=folder)


def _build(folder: Path, catalogue: Catalogue, old: Index | None) -> None:
    since = _last_crop(old.folder) if old else 0
    searched, train = (_read(catalogue, split, since) for split in ("gallery", "train"))
    same_people = not len(train["id"])
    if old:
        searched, train = _joined(old.searched, searched), _joined(old.train, train)
    order = np.argsort(codes(searched["camera"]), kind="stable")  # As rankers want them.
    _save(folder / "gallery", {name: column[order] for name, column in searched.items()})
    _save(folder / "train", train)
    if not len(order):
        return
    index = Index(folder)
    gallery, fitted = index.gallery(), old and old.keep("fitted", lambda: {"crops": np.array(0)})
    if old and fitted and ALWAYS_REFIT < len(order) <= (1 + REFIT_GROWTH) * fitted["crops"]:
        _save(folder / "fitted", fitted)
        _carry_over(old, index, np.argsort(order)[: len(old.searched["id"])], same_people)
    else:
        _save(folder / "fitted", {"crops": np.array(len(order))})
    gallery.prepare(gallery.default_method)


def _carry_over(old: Index, new: Index, old_rows: np.ndarray, same_people: bool) -> None:
    """Link the new crops into the old refinement, and keep the thresholds if they still apply."""
    before, now = old.gallery(), new.gallery()
    if now.default_method == "adaptive":
        method, refined = METHODS["adaptive"], before.rankers.ranker("adaptive").refined
        assert refined
        refined = refiner(method, now.train).extend(refined, now.crops.anonymous(), old_rows)
        _save(new.folder / refinement_name(method), refined.arrays())
    if same_people and before.cameras == now.cameras and before.impostors == now.impostors:
        for table in old.folder.glob(f"{TABLES}*"):
            shutil.copytree(table, new.folder / table.name)


def _read(catalogue: Catalogue, split: str, since: int) -> Arrays:
    where = "number > ? AND split = ?", since, split
    entries = catalogue.entries(*where)
    cells = dict(zip(Entry._fields, zip(*entries)))
    kinds = {"time": float, "held_out": bool, "unseen": bool}
    columns = {name: np.array(cells.get(name, ()), kinds.get(name, str)) for name in COLUMNS}
    return {"features": catalogue.vectors(*where), **columns}


def _joined(first: Arrays, second: Arrays) -> Arrays:
    return {name: np.concatenate([first[name], second[name]]) for name in first}


def _crops(arrays: Arrays) -> Crops:
    known = {
        n: arrays[n] for n in ("track", "path", "person", "checksum") if (arrays[n] != "").any()
    }
    time = arrays["time"] if np.isfinite(arrays["time"]).any() else None
    return Crops(arrays["features"], arrays["camera"], time=time, **known)


def _last_number(catalogue: Catalogue) -> int:
    return catalogue.query("SELECT coalesce(max(number), 0) FROM crops")[0][0]


def _last_crop(index: Path) -> int:
    return int(index.name.removeprefix(PREFIX).partition("-")[0])


def _load(folder: Path) -> Arrays:
    return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.iterdir()}


def _save(folder: Path, arrays: Arrays) -> None:
    with _whole(folder) as partial:
        for name, array in arrays.items():
            np.save(partial / name, array)


@contextlib.contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """Give a private folder that becomes `folder` once it is whole."""
    partial = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    try:
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
