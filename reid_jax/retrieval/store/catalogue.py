"""A stored gallery's SQLite file, which alone holds the truth: its crops, pictures and vectors."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reid_jax.errors import UserError, check_version
from reid_jax.features import Crops

FORMAT_VERSION = 2
NAME = "gallery.sqlite"
VERSION_1 = """
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE crops (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, camera TEXT NOT NULL, time REAL,
    track TEXT NOT NULL, path TEXT NOT NULL, person TEXT NOT NULL, source TEXT NOT NULL,
    split TEXT NOT NULL, checksum TEXT NOT NULL, held_out INTEGER NOT NULL,
    unseen INTEGER NOT NULL, UNIQUE (id, split)
);
-- A crop's sources after its first.
CREATE TABLE other_sources (id TEXT NOT NULL, source TEXT NOT NULL, PRIMARY KEY (source, id));
CREATE TABLE vectors (number INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE pictures (checksum TEXT PRIMARY KEY, picture BLOB NOT NULL);
PRAGMA user_version = 1;
COMMIT;
"""
TO_VERSION_2 = (
    *(
        f"ALTER TABLE crops ADD COLUMN {column}"
        for column in ("frame INTEGER", "box TEXT NOT NULL DEFAULT ''", "first REAL", "last REAL")
    ),
    "ALTER TABLE crops ADD COLUMN own_clock INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE videos (
        number INTEGER PRIMARY KEY, path TEXT NOT NULL, camera TEXT NOT NULL, start REAL,
        checksum TEXT NOT NULL, stamp TEXT NOT NULL, detector TEXT NOT NULL, tracker TEXT,
        thinned INTEGER NOT NULL
    )""",
    "CREATE TABLE video_sources (source TEXT, video INTEGER, PRIMARY KEY (source, video))",
    """CREATE TABLE tracks (
        number INTEGER PRIMARY KEY AUTOINCREMENT, video INTEGER NOT NULL, rows BLOB NOT NULL
    )""",
    "CREATE INDEX tracks_by_video ON tracks (video)",
    "CREATE INDEX crops_of_videos ON crops (track) WHERE frame IS NOT NULL",
    "PRAGMA user_version = 2",
)


class Entry(NamedTuple):
    """What a gallery knows of one crop. Text that is not known is empty."""

    id: str
    camera: str
    time: float | None
    track: str
    path: str  # As its source gave it.
    person: str
    source: str
    split: str  # `gallery`, or `train` for the labelled people who are never searched.
    checksum: str  # Of its picture.
    held_out: bool  # As a feature file's `train_held_out`.
    unseen: bool  # A training person whom the model never saw, and who can calibrate.
    # The rest is known of a crop from a video.
    frame: int | None = None  # From 1.
    box: str = ""  # Left, top, width and height, as `--box` takes them.
    first: float | None = None  # The times of its track's first and last boxes.
    last: float | None = None
    own_clock: bool = False  # Its times count from the video's first frame.


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME

    def exists(self) -> bool:
        """`Path.exists` would take another user's gallery for none."""
        try:
            return bool(self.path.stat())
        except FileNotFoundError, NotADirectoryError:
            return False
        except PermissionError as error:
            raise UserError(
                f"You may not read {self.path.parent}. A gallery is private: use its owner's "
                "account, or have them share it."
            ) from error

    def check_exists(self) -> None:
        if not self.exists():
            raise UserError(
                f"{self.path.parent} holds no gallery. Make one with `reid-jax gallery add`."
            )

    def create(self) -> None:
        partial = self.path.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        os.close(os.open(partial, os.O_CREAT, 0o600))  # It holds pictures of people.
        with _connected(partial) as database:
            database.executescript(VERSION_1)
        partial.replace(self.path)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Give a connection whose changes all land, or none of them."""
        self.check_exists()
        with _connected(self.path) as database, database:
            check_version(self.path, version := _version(database), FORMAT_VERSION)
            if version == 1:
                database.execute("BEGIN IMMEDIATE")
                for statement in TO_VERSION_2 if _version(database) == 1 else ():
                    database.execute(statement)
                database.commit()
            database.execute("PRAGMA secure_delete = ON")
            yield database

    def query(self, sql: str, *values: object) -> list[Any]:
        with self.transaction() as database:
            return database.execute(sql, values).fetchall()

    def fact(self, name: str, default: Any = None) -> Any:
        found = self.query("SELECT value FROM facts WHERE name = ?", name)
        return json.loads(found[0][0]) if found else default

    def entries(self, where: str = "1", *values: object) -> list[Entry]:
        sql = f"SELECT {', '.join(Entry._fields)} FROM crops WHERE {where} ORDER BY number"
        return list(map(Entry._make, self.query(sql, *values)))

    def vectors(self, where: str = "1", *values: object) -> np.ndarray:
        """Return those of `entries`, row for row."""
        sql = f"SELECT vector FROM crops JOIN vectors USING (number) WHERE {where} ORDER BY number"
        joined = bytearray()
        with self.transaction() as database:
            for (vector,) in database.execute(sql, values):
                joined += vector
        return np.frombuffer(joined, "<f4").reshape(-1, self.fact("width", 1))

    def is_empty(self) -> bool:
        return not self.query("SELECT 1 FROM crops LIMIT 1")

    def searchable(self) -> tuple[list[Entry], np.ndarray]:
        """Return the gallery's crops as they were added, and their vectors."""
        sql = f"SELECT {', '.join(Entry._fields)}, vector FROM crops JOIN vectors USING (number) "
        # One statement, so that a writer cannot come between.
        if not (rows := self.query(sql + "WHERE split = 'gallery' ORDER BY number")):
            raise UserError(f"{self.path.parent} has no searchable crops. Add some.")
        vectors = np.frombuffer(b"".join(row[-1] for row in rows), "<f4").reshape(len(rows), -1)
        return [Entry._make(row[:-1]) for row in rows], vectors

    def last_crop(self) -> int:
        """Return the number of the crop that came last. No number is used twice."""
        return self.query("SELECT coalesce(max(number), 0) FROM crops")[0][0]

    def known(self, ids: Sequence[str], split: str) -> np.ndarray:
        """Mark the ids that the split already holds."""
        with self.transaction() as database:
            sql = "SELECT 1 FROM crops WHERE id = ? AND split = ?"
            return np.array(
                [bool(database.execute(sql, (id, split)).fetchone()) for id in ids], bool
            )

    def note_source(self, ids: Sequence[str], source: str) -> None:
        """Record that a source also holds these crops, so that removing it takes them."""
        sql = "INSERT OR IGNORE INTO other_sources "
        sql += "SELECT id, ? FROM crops WHERE id = ? AND source != ?"
        with self.transaction() as database:
            database.executemany(sql, [(source, id, source) for id in ids])

    def ids_with(self, column: str, value: str) -> set[str]:
        """Return the ids of the crops with some camera, track, id or source."""
        tables = ("crops", "other_sources") if column == "source" else ("crops",)
        found = (
            self.query(f"SELECT id FROM {table} WHERE {column} = ?", value) for table in tables
        )
        return {id for rows in found for (id,) in rows}

    def replace_vectors(self, vectors: np.ndarray, unseen: np.ndarray, model: str) -> None:
        """Give every crop, in the order of `entries`, another model's vector."""
        with self.transaction() as database:
            numbers = database.execute("SELECT number FROM crops ORDER BY number").fetchall()
            for (number,), vector, flag in zip(
                numbers, np.ascontiguousarray(vectors, "<f4"), unseen.tolist()
            ):
                sql = "UPDATE vectors SET vector = ? WHERE number = ?"
                database.execute(sql, (vector.data, number))
                database.execute("UPDATE crops SET unseen = ? WHERE number = ?", (flag, number))
            _set_facts(database, model=model, width=vectors.shape[1])

    def set_facts(self, **facts: object) -> None:
        with self.transaction() as database:
            _set_facts(database, **facts)

    def picture(self, checksum: str) -> bytes | None:
        found = self.query("SELECT picture FROM pictures WHERE checksum = ?", checksum)
        return found[0][0] if found else None

    def read(self, crop: Crops) -> bytes | None:
        return None if crop.checksum is None else self.picture(str(crop.checksum[0]))

    def gone(self, crops: Crops, ids: Sequence[str]) -> Sequence[bool]:
        return (~self.known(ids, "gallery")).tolist()


def columns(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
    """Return an array for each field. A number that is not known is NaN, or for a frame 0."""
    cells = dict(zip(Entry._fields, zip(*entries)))
    kinds: dict[str, type] = dict.fromkeys(("time", "frame", "first", "last"), float)
    kinds |= dict.fromkeys(("held_out", "unseen", "own_clock"), bool)
    arrays: dict[str, np.ndarray] = {
        name: np.array(cells.get(name, ()), kinds.get(name, str)) for name in Entry._fields
    }
    return arrays | {"frame": np.nan_to_num(arrays["frame"]).astype(int)}


def insert_crops(
    database: sqlite3.Connection,
    entries: Sequence[Entry],
    vectors: np.ndarray,
    pictures: Iterable[bytes | None],
    model: str,
) -> None:
    sql = f"INSERT INTO crops VALUES (NULL{', ?' * len(Entry._fields)})"
    for entry, vector, picture in zip(entries, np.ascontiguousarray(vectors, "<f4"), pictures):
        number = database.execute(sql, entry).lastrowid
        database.execute("INSERT INTO vectors VALUES (?, ?)", (number, vector.data))
        if picture:
            row = entry.checksum, picture
            database.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?)", row)
    _set_facts(database, model=model, width=vectors.shape[1])


def _version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _set_facts(database: sqlite3.Connection, **facts: object) -> None:
    rows = [(name, json.dumps(value)) for name, value in facts.items()]
    database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot use {path} ({error}). Nothing in it is lost. Free some space or check its "
            "permissions, and run the same command again."
        ) from error
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
