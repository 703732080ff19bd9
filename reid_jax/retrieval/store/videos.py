"""The part of a gallery's catalogue that knows its videos, and every box of their tracks."""

import functools
import hashlib
import os
import sqlite3
from typing import NamedTuple

import numpy as np

from reid_jax import files
from reid_jax.footage.boxes import whole
from reid_jax.footage.tracklets import BOX, SCORE, TIME
from reid_jax.retrieval.store.catalogue import Catalogue

TRACKS = "SELECT CAST(number AS TEXT) FROM tracks WHERE video = ?"
OF_VIDEO = f"frame IS NOT NULL AND track IN ({TRACKS})"  # A condition on crops.


class StoredVideo(NamedTuple):
    number: int
    path: str
    camera: str
    start: float | None
    checksum: str
    stamp: str  # Its size and time of change. While they stay, it is not read again.
    detector: str = ""  # Its `identity`.
    tracker: str | None = ""  # Saved, and empty at the start. None once the video is finished.
    thinned: bool = False  # Some of it has been erased.

    def is_in_place(self) -> bool:
        """Say whether its path still holds this recording."""
        path = self.path
        return os.path.isfile(path) and (
            (now := stamp(path)) == self.stamp or _checksum_at(path, now) == self.checksum
        )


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

    def of_track(self, track: str) -> StoredVideo | None:
        found = self.find("number = (SELECT video FROM tracks WHERE number = ?)", track)
        return found[0] if found else None

    def having(self, column: str, value: str) -> list[StoredVideo]:
        """Return those of a camera or a source. No other column names a whole video."""
        if column != "source":
            return self.find("camera = ?", value) if column == "camera" else []
        listed = "number IN (SELECT video FROM video_sources WHERE source = ?1)"
        found = self.find(f"path = ?1 OR {listed}", value)
        return found or list(filter(None, [self.of_file(value)]))

    def insert(self, video: StoredVideo) -> StoredVideo:
        with self.catalogue.transaction() as database:
            sql = f"INSERT INTO videos VALUES (NULL{', ?' * len(video[1:])})"
            return video._replace(number=database.execute(sql, video[1:]).lastrowid or 0)

    def update(self, old: StoredVideo, new: StoredVideo) -> None:
        """Change a video's record, and its crops' path and times with it."""
        shift = (new.start or 0) - (old.start or 0)
        with self.catalogue.transaction() as database:
            database.execute(
                "UPDATE crops SET path = ?1, source = ?1, time = time + ?2, first = first + ?2, "
                f"last = last + ?2, own_clock = ?3 WHERE {OF_VIDEO}",
                (new.path, shift, new.start is None, old.number),
            )
            database.execute(f"REPLACE INTO videos VALUES (?{', ?' * len(new[1:])})", new)

    def note_source(self, video: StoredVideo, source: str) -> None:
        """Record a folder, a CSV or a copy that holds the video, so that removing it takes this."""
        self.catalogue.query("REPLACE INTO video_sources VALUES (?, ?)", source, video.number)

    def crop_ids(self, video: StoredVideo) -> list[str]:
        found = self.catalogue.query(f"SELECT id FROM crops WHERE {OF_VIDEO}", video.number)
        return [id for (id,) in found]

    def tracks(self, video: StoredVideo) -> list[tuple[int, np.ndarray]]:
        """Return each track's number, and its rows as a tracklet's are."""
        sql = "SELECT number, rows FROM tracks WHERE video = ? ORDER BY number"
        return [(number, as_rows(blob)) for number, blob in self.catalogue.query(sql, video.number)]

    def in_view(self, video: StoredVideo, seconds: float) -> dict[tuple[int, ...], str]:
        """Return the box of each track at a moment of the video, and one of that track's crops."""
        found = self.catalogue.query(
            "SELECT min(id), rows FROM crops JOIN tracks ON tracks.number = track WHERE video = ? "
            "AND frame IS NOT NULL AND ? BETWEEN first - 0.002 AND last + 0.002 GROUP BY track",
            video.number,
            (video.start or 0) + seconds,
        )
        tracks = ((id, as_rows(blob)) for id, blob in found)
        return {whole(own[np.abs(own[:, TIME] - seconds).argmin(), BOX]): id for id, own in tracks}


def stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns}"


@functools.lru_cache(1024)
def _checksum_at(path: str, stamp: str) -> str:
    """A copied video has a new stamp for good, and each of its frames would hash it again."""
    return checksum(path)


def checksum(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def insert_track(database: sqlite3.Connection, video: StoredVideo, rows: np.ndarray) -> int:
    sql = "INSERT INTO tracks VALUES (NULL, ?, ?)"
    return database.execute(sql, (video.number, rows.astype("<f4").tobytes())).lastrowid or 0


def save_tracker(database: sqlite3.Connection, video: StoredVideo, saved: str | None) -> None:
    database.execute("UPDATE videos SET tracker = ? WHERE number = ?", (saved, video.number))


def as_rows(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, "<f4").reshape(-1, SCORE + 1)
