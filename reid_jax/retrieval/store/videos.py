"""The part of a gallery's catalogue that knows its videos, and every box of their tracks."""

import hashlib
import os
import sqlite3
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from reid_jax import files
from reid_jax.footage.boxes import whole
from reid_jax.footage.tracklets import BOX, SCORE, TIME
from reid_jax.retrieval.store.catalogue import Catalogue, delete_crops

OF_VIDEO = (
    "frame IS NOT NULL AND track IN (SELECT CAST(number AS TEXT) FROM tracks WHERE video = ?)"
)


class StoredVideo(NamedTuple):
    number: int
    path: str
    camera: str
    start: float | None
    checksum: str
    stamp: str  # Its size and time of change. While they stay, it is not read again.
    tracker: str | None  # Saved, while it is unfinished. Empty means that it starts afresh.


class Videos:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue

    def find(self, where: str = "1", *values: object) -> list[StoredVideo]:
        sql = f"SELECT {', '.join(StoredVideo._fields)} FROM videos WHERE {where} ORDER BY number"
        return list(map(StoredVideo._make, self.catalogue.query(sql, *values)))

    def of_file(self, path: files.PathLike) -> StoredVideo | None:
        """Return what the gallery holds of a video, wherever it lay when it was added."""
        if not os.path.isfile(path := str(files.absolute(path))):
            return None
        found = self.find("path = ? AND stamp = ?", path, stamp(path))
        if not found and self.find("stamp LIKE ?", f"{os.path.getsize(path)} %"):
            found = self.find("checksum = ?", checksum(path))
        return found[0] if found else None

    def insert(self, video: StoredVideo) -> StoredVideo:
        with self.catalogue.transaction() as database:
            sql = f"INSERT INTO videos VALUES (NULL{', ?' * len(video[1:])})"
            return video._replace(number=database.execute(sql, video[1:]).lastrowid or 0)

    def update(self, old: StoredVideo, new: StoredVideo) -> None:
        """Give a video, and its crops, another path or start."""
        with self.catalogue.transaction() as database:
            database.execute(
                "UPDATE crops SET path = ?1, source = ?1, time = time + ?2, first = first + ?2, "
                f"last = last + ?2, own_clock = ?3 WHERE {OF_VIDEO}",
                (new.path, (new.start or 0) - (old.start or 0), new.start is None, old.number),
            )
            sql = "UPDATE videos SET path = ?, start = ?, stamp = ? WHERE number = ?"
            database.execute(sql, (new.path, new.start, new.stamp, old.number))

    def crop_ids(self, video: StoredVideo) -> list[str]:
        found = self.catalogue.query(f"SELECT id FROM crops WHERE {OF_VIDEO}", video.number)
        return [id for (id,) in found]

    def tracks(self, video: StoredVideo) -> list[tuple[int, np.ndarray]]:
        """Return each track's number, and its rows as a tracklet's are."""
        sql = "SELECT number, rows FROM tracks WHERE video = ? ORDER BY number"
        return [(number, _rows(blob)) for number, blob in self.catalogue.query(sql, video.number)]

    def in_view(self, video: StoredVideo, seconds: float) -> dict[tuple[int, ...], str]:
        """Return the box of each track at a moment of the video, and one of that track's crops."""
        sql = (
            "SELECT min(id), rows FROM crops JOIN tracks ON tracks.number = track WHERE video = ? "
        )
        sql += "AND frame IS NOT NULL AND ? BETWEEN first - 0.002 AND last + 0.002 GROUP BY track"
        found = self.catalogue.query(sql, video.number, (video.start or 0) + seconds)
        tracks = ((id, _rows(blob)) for id, blob in found)
        return {
            whole(rows[np.abs(rows[:, TIME] - seconds).argmin(), BOX]): id for id, rows in tracks
        }

    def clear(self, video: StoredVideo) -> None:
        keys = [(id, "gallery") for id in self.crop_ids(video)]
        with self.catalogue.transaction() as database:
            delete_crops(database, keys)
            database.execute("DELETE FROM tracks WHERE video = ?", [video.number])


def stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns}"


def checksum(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def insert_track(database: sqlite3.Connection, video: StoredVideo, rows: np.ndarray) -> int:
    sql = "INSERT INTO tracks VALUES (NULL, ?, ?)"
    return database.execute(sql, (video.number, rows.astype("<f4").tobytes())).lastrowid or 0


def save_tracker(database: sqlite3.Connection, video: StoredVideo, saved: str | None) -> None:
    database.execute("UPDATE videos SET tracker = ? WHERE number = ?", (saved, video.number))


def erase_before(database: sqlite3.Connection, tracks: Collection[str], moment: float) -> None:
    """Erase the boxes of some tracks up to a time."""
    sql = "SELECT rows, start FROM tracks t JOIN videos v ON video = v.number WHERE t.number = ?"
    for track in tracks:
        blob, start = database.execute(sql, [track]).fetchone()
        time = ((start or 0) + _rows(blob)[:, TIME].astype(float)).round(3)
        kept = _rows(blob)[time >= min(moment, time[-1])]
        database.execute("UPDATE tracks SET rows = ? WHERE number = ?", (kept.tobytes(), track))
        crops = "UPDATE crops SET first = ? WHERE frame IS NOT NULL AND track = ?"
        database.execute(crops, (time[-len(kept)], track))


def tidy(database: sqlite3.Connection, thinned: Collection[str]) -> None:
    """After something of some tracks is erased, erase what else of them the catalogue holds."""
    sql = (
        "UPDATE videos SET tracker = '' WHERE number = (SELECT video FROM tracks WHERE number = ?)"
    )
    database.executemany(sql, [(track,) for track in thinned])
    left = "SELECT CAST(track AS INTEGER) FROM crops WHERE frame IS NOT NULL"
    database.execute(f"DELETE FROM tracks WHERE number NOT IN ({left})")
    # A saved tracker holds pictures of people who are in no track yet, and whom nobody can name.
    database.execute("UPDATE videos SET tracker = '' WHERE tracker IS NOT NULL")
    empty = "number NOT IN (SELECT video FROM tracks)"
    database.execute(f"DELETE FROM videos WHERE tracker = '' AND {empty}")


def _rows(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, "<f4").reshape(-1, SCORE + 1)
