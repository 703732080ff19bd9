"""Erases crops from a stored gallery's catalogue, with all else that it holds of their tracks."""

import itertools
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from reid_jax import times
from reid_jax.footage.tracklets import TIME
from reid_jax.progress import note
from reid_jax.retrieval.store.catalogue import Entry
from reid_jax.retrieval.store.selection import Selection
from reid_jax.retrieval.store.videos import StoredVideo, as_rows, save_tracker


class Erasure(NamedTuple):
    crops: Sequence[Entry]
    forgotten: Sequence[StoredVideo] = ()  # Adding one of these again follows it anew.
    before: float = -np.inf
    begun: frozenset[str] = frozenset()  # Tracks that have boxes before then.
    stopped: Sequence[StoredVideo] = ()  # Whose saved trackers may hold people from before then.

    @classmethod
    def of(cls, named: Selection, before: float | None) -> Self:
        if before is None:
            return cls(*named)
        time, first = np.array([(c.time, c.first) for c in named.crops], float).reshape(-1, 2).T
        if kept := (~times.comparable(time, before)).sum():
            note(f"Kept {kept:,} crops with no time like {times.shown(before)}.")
        crops, begun = (
            list(itertools.compress(named.crops, times.within(each, before=before)))
            for each in (time, first)
        )
        stopped = [
            video
            for video in named.videos
            if video.tracker and times.within(np.array(video.start or 0), before=before)
        ]
        return cls(crops, (), before, frozenset(crop.track for crop in begun), stopped)

    def __bool__(self) -> bool:
        return bool(self.crops or self.forgotten or self.begun or self.stopped)

    def apply(self, database: sqlite3.Connection) -> None:
        keys = [(crop.id, crop.split) for crop in self.crops]
        database.executemany("DELETE FROM crops WHERE id = ? AND split = ?", keys)
        tracks = self.begun | {crop.track for crop in self.crops if crop.frame}
        of_track = "number = (SELECT video FROM tracks WHERE number = ?)"
        database.executemany(f"UPDATE videos SET thinned = 1 WHERE {of_track}", zip(tracks))
        numbers = [(video.number,) for video in self.forgotten]
        database.executemany("DELETE FROM videos WHERE number = ?", numbers)
        for track in self.begun:
            self._trim(database, track)
        for video in self.stopped:
            self._trim_tracker(database, video)
        for table, column, living in (
            ("other_sources", "id", "id FROM crops"),
            ("vectors", "number", "number FROM crops"),
            ("pictures", "checksum", "checksum FROM crops"),
            ("tracks", "number", "CAST(track AS INTEGER) FROM crops WHERE frame IS NOT NULL"),
            ("video_sources", "video", "number FROM videos"),
        ):
            database.execute(f"DELETE FROM {table} WHERE {column} NOT IN (SELECT {living})")

    def _trim(self, database: sqlite3.Connection, track: str) -> None:
        joined = "tracks JOIN videos ON video = videos.number WHERE tracks.number = ?"
        blob, start = database.execute(f"SELECT rows, start FROM {joined}", [track]).fetchone()
        time = ((start or 0) + as_rows(blob)[:, TIME].astype(float)).round(3)
        kept = as_rows(blob)[time >= min(self.before, time[-1])]
        database.execute("UPDATE tracks SET rows = ? WHERE number = ?", (kept.tobytes(), track))
        crops = "UPDATE crops SET first = ? WHERE frame IS NOT NULL AND track = ?"
        database.execute(crops, (time[-len(kept)], track))

    def _trim_tracker(self, database: sqlite3.Connection, video: StoredVideo) -> None:
        from reid_jax.footage.tracker import Tracker  # SciPy is slow to import.

        tracker = Tracker(video.tracker or "")
        tracker.forget_before(self.before - (video.start or 0))
        save_tracker(database, video, tracker.save())
