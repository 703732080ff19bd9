"""MARS (Zheng et al., 2016). As in its authors' protocol, the query tracks stay in the gallery."""

import re

import numpy as np

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.records import Records
from reid_jax.errors import UserError, listed
from reid_jax.features import JUNK

LAYOUT = "MARS"
SIDES = ("train", "test")
NAMES, TRACKS, QUERIES = "info/{}_name.txt", "info/tracks_{}_info.mat", "info/query_IDX.mat"
INFO = (*map(NAMES.format, SIDES), *map(TRACKS.format, SIDES), QUERIES)
NAME = re.compile(r"(00-1|[0-9]{4})C[0-9]T[0-9]+F[0-9]+\.jpg")
EXAMPLE = "0001C1T0001F001.jpg"
DISTRACTOR = "0000"
MEND = "Copy the `info` folder again, from the evaluation code of MARS's authors."


def read(root: files.Path) -> Dataset | None:
    if not ((root / "bbox_test").is_dir() or (root / TRACKS.format("test")).exists()):
        return None
    if missing := [name for name in INFO if not (root / name).exists()]:
        raise UserError(f"{root} looks like MARS, but lacks {listed(missing)}. {MEND}")
    (train, _), (test, track) = (_side(root, side) for side in SIDES)
    query = test[np.isin(track, _query_tracks(root, test, track))]
    parts = train.as_split("train"), query.as_split("query"), test.as_split("gallery")
    sources = tuple(str(root / name) for name in INFO)
    return Dataset(LAYOUT, Folder(str(root)), Records.joined(parts), (DISTRACTOR,), sources).noting(
        "As in MARS's own protocol, the query tracks are in the gallery too, so their "
        f"{len(query):,} images count twice."
    )


def _side(root: files.Path, side: str) -> tuple[Records, np.ndarray]:
    """Return the frames of training or of the test, and each one's row in the table, from 1."""
    listing, table = root / NAMES.format(side), root / TRACKS.format(side)
    names = _names(listing)
    first, last, person, camera = _matrix(table, f"track_{side}_info", columns=4).T
    if len(broken := np.flatnonzero((first != np.append(0, last[:-1]) + 1) | (last < first))):
        raise UserError(
            f"{table} row {broken[0] + 1}: frames {first[broken[0]]:,} to {last[broken[0]]:,} are "
            f"not a run that follows the row before. {MEND}"
        )
    if last[-1] != len(names):
        raise UserError(
            f"{table} covers {last[-1]:,} frames, but {listing.name} names {len(names):,}. {MEND}"
        )
    row = np.repeat(np.arange(len(first)), last - first + 1)
    folders = [f"{each:04}" if each != -1 else "00-1" for each in person.tolist()]
    starts = np.array([f"{folder}C{each}" for folder, each in zip(folders, camera.tolist())])
    if len(odd := np.flatnonzero(~np.strings.startswith(names, starts[row]))):
        raise UserError(
            f"{table} row {row[odd[0]] + 1} is person {person[row[odd[0]]]} in camera "
            f"{camera[row[odd[0]]]}, but {listing.name} gives it the frame {names[odd[0]]}. {MEND}"
        )
    unknown = np.full(len(names), "")
    records = Records(
        path=np.array([f"bbox_{side}/{folder}/" for folder in folders])[row] + names,
        person=np.where(person == -1, JUNK, folders)[row],
        camera=np.array(list(map(str, camera.tolist())))[row],
        split=unknown,
        time=np.full(len(names), np.nan),
        track=np.array([f"{side}_{number + 1}" for number in range(len(first))])[row],
        mask=unknown,
    )
    return records, row + 1


def _query_tracks(root: files.Path, test: Records, track: np.ndarray) -> np.ndarray:
    queries = _matrix(root / QUERIES, "query_IDX").ravel()
    sought = track[~np.isin(test.person, (JUNK, DISTRACTOR))]
    rows, counts = np.unique(queries, return_counts=True)
    faults = {
        "which are absent, junk or distractors there": np.setdiff1d(rows, sought),
        "more than once": rows[counts > 1],
    }
    for cause, odd in faults.items():
        if len(odd):
            raise UserError(
                f"{root / QUERIES} names row(s) {listed(odd)} of {TRACKS.format('test')}, "
                f"{cause}. {MEND}"
            )
    return queries


def _names(listing: files.Path) -> np.ndarray:
    lines = listing.read_bytes().decode("utf-8-sig", "replace").rstrip().splitlines()
    names = list(map(str.strip, lines))
    for number, name in enumerate(names, 1):
        if not NAME.fullmatch(name):
            raise UserError(f"{listing} line {number} is not a name like {EXAMPLE}. {MEND}")
    return np.array(names, str)


def _matrix(path: files.Path, name: str, columns: int = 0) -> np.ndarray:
    import scipy.io

    with path.open("rb") as file:
        try:
            content = scipy.io.loadmat(file)
        except Exception as error:  # SciPy raises many kinds for a damaged file.
            raise UserError(f"{path} cannot be read ({error}). {MEND}") from error
    matrix = np.asarray(content.get(name, ()))
    is_whole = matrix.dtype.kind in "iuf" and matrix.size and (matrix == matrix.round()).all()
    if not is_whole or (columns and matrix.shape[1:] != (columns,)):
        shape = f" in {columns} columns" * bool(columns)
        raise UserError(f"{path} holds no `{name}` of whole numbers{shape}. {MEND}")
    return matrix.astype(np.int64)
