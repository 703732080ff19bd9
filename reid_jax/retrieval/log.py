"""The console's log, in SQLite. A search is its events, replayed. Events name crops by id."""

import contextlib
import itertools
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from reid_jax import files
from reid_jax.errors import NotFound, UserError, check_version
from reid_jax.features import Crops, FeatureSet, unit_length
from reid_jax.retrieval.crop_ids import OF_VECTOR, crop_ids
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.search import cell

FORMAT_VERSION = 3
VERSION_2 = (
    """CREATE TABLE searches (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, method TEXT NOT NULL, study INTEGER NOT NULL,
        features BLOB NOT NULL, picture BLOB NOT NULL, camera TEXT NOT NULL, time REAL, path TEXT,
        crop TEXT, checksum TEXT, model TEXT
    )""",
    """CREATE TABLE events (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, search INTEGER NOT NULL REFERENCES searches,
        kind TEXT NOT NULL, camera TEXT, crop TEXT, rank INTEGER, page INTEGER, method TEXT,
        path TEXT, features BLOB
    )""",
    "CREATE INDEX events_by_search ON events (search)",
)
FROM_VERSION_1 = (
    "ALTER TABLE searches ADD COLUMN crop TEXT",
    "ALTER TABLE searches ADD COLUMN checksum TEXT",
    "ALTER TABLE searches ADD COLUMN model TEXT",
    "ALTER TABLE events RENAME COLUMN row TO crop",
    "ALTER TABLE events ADD COLUMN path TEXT",
    "ALTER TABLE events ADD COLUMN features BLOB",
    "DROP TABLE gallery",
)
FROM_VERSION_2 = (
    *(
        f"ALTER TABLE searches ADD COLUMN {column} TEXT"
        for column in ("name", "owner", "key", "person", "compares")
    ),
    "ALTER TABLE searches ADD COLUMN erased INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE searches ADD COLUMN has_heartbeat INTEGER NOT NULL DEFAULT 1",
    "UPDATE searches SET has_heartbeat = 0",  # Their pages did not say when they were in use.
    *(f"ALTER TABLE events ADD COLUMN {column} TEXT" for column in ("operator", "key")),
    "ALTER TABLE events ADD COLUMN correct INTEGER",
    "CREATE INDEX searches_by_key ON searches (key)",
    # Those studies alternated, so a search without fusion belongs with the one before it.
    """UPDATE searches SET compares = (
        SELECT method FROM searches AS fused
        WHERE study AND method != 'single' AND fused.id <= searches.id ORDER BY id DESC
    ) WHERE study""",
)
NO_QUERY = (
    "features = x'', picture = x'', camera = '', time = NULL, path = NULL, crop = NULL, "
    "checksum = NULL, person = NULL"
)


class Log:
    def __init__(self, path: str, features: FeatureSet | None = None) -> None:
        """`features` is the file that is served, which a log of version 1 needs."""
        self.path, self._lock = path, threading.RLock()
        with self._explained():
            self._open(features)

    def add_search(self, **columns: Any) -> int:
        return self._insert("searches", at=time.time(), **columns)

    def add_event(self, search: int, **columns: Any) -> None:
        self._insert("events", at=time.time(), search=search, **columns)

    def change_search(self, search: int, **columns: Any) -> None:
        sql = f"UPDATE searches SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?"
        with self.writing() as database:
            database.execute(sql, [*columns.values(), search])

    def search(self, search: int) -> sqlite3.Row:
        found = self._query("SELECT * FROM searches WHERE id = ?", search)
        if not found:
            raise NotFound(f"There is no search {search} in {self.path}. Was that file deleted?")
        if found[0]["erased"]:
            raise NotFound(f"Search {search} has been erased.")
        return found[0]

    def started_by(self, key: str | None) -> int | None:
        """Return the search that a request with that key has already started."""
        found = self._query("SELECT id FROM searches WHERE key = ?", key)
        return found[0]["id"] if found else None

    def began(self, search: int) -> float:
        """Return when a search began, or 0 if it is erased or never was."""
        return self._query("SELECT total(at) FROM searches WHERE id = ?", search)[0][0]

    def revision(self) -> float:
        """Return a number that changes when a search begins or is erased."""
        return self._query("SELECT total(at) FROM searches")[0][0]

    def find(
        self, text: str, count: int, skip: int = 0, owner: str | None = None
    ) -> tuple[list[sqlite3.Row], int]:
        """Return the newest searches with that number, or text in name or owner, and how many."""
        where = "NOT erased AND (?1 = '' OR id = ?1 OR holds(name, ?1) OR holds(owner, ?1))"
        where += " AND (?2 IS NULL OR owner = ?2)"
        sql = f"SELECT id, at, name, owner FROM searches WHERE {where} ORDER BY id DESC"
        ((total,),) = self._query(f"SELECT count(*) FROM searches WHERE {where}", text, owner)
        return self._query(f"{sql} LIMIT ?3 OFFSET ?4", text, owner, count, skip), total

    def studied(self) -> list[sqlite3.Row]:
        sql = "SELECT id, method, compares, owner FROM searches WHERE study AND NOT erased"
        return self._query(f"{sql} ORDER BY id")

    def queries(self) -> list[sqlite3.Row]:
        return self._query("SELECT id, crop, checksum FROM searches ORDER BY id")

    def events(self, search: int) -> list[sqlite3.Row]:
        return self._query("SELECT * FROM events WHERE search = ? ORDER BY id", search)

    def erase_search(self, search: int) -> None:
        """Erase all but its number, which must never come to mean another search."""
        blank = f"{NO_QUERY}, name = NULL, owner = NULL, at = 0, method = '', erased = 1"
        with self.writing() as database:
            database.execute("DELETE FROM events WHERE search = ?", [search])
            database.execute(f"UPDATE searches SET {blank} WHERE id = ?", [search])

    def erase(self, ids: Collection[str], checksums: Collection[str]) -> None:
        """Erase every copy of some crops, and of uploads of the same files. The rest stays."""
        with self.writing() as database:
            for event in database.execute("SELECT id, crop FROM events").fetchall():
                if event["crop"] in ids:
                    sql = "UPDATE events SET crop = NULL, path = NULL, features = NULL WHERE id = ?"
                    database.execute(sql, [event["id"]])
            for search in database.execute("SELECT id, crop, checksum FROM searches").fetchall():
                if search["crop"] in ids or search["checksum"] in checksums:
                    database.execute(f"UPDATE searches SET {NO_QUERY} WHERE id = ?", [search["id"]])

    def follow(self, gallery: Gallery) -> None:
        """Find again the crops that were known by their vectors, and have been embedded anew."""
        crops = gallery.crops
        if crops.path is None:
            return
        for table in ("searches", "events"):
            sql = f"SELECT crop, path, features FROM {table} WHERE crop LIKE '{OF_VECTOR}%'"
            lost = [old for old in self._query(sql) if gallery.row_of(old["crop"]) is None]
            rows = dict(zip(crops.path.tolist(), itertools.count())) if lost else {}
            moves = [
                (str(gallery.ids[row]), id)
                for id, path, vector in lost
                if (row := rows.get(path)) is not None and _same(vector, crops.features[row])
            ]
            if moves:
                with self.writing() as database:
                    database.executemany(f"UPDATE {table} SET crop = ? WHERE crop = ?", moves)

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Make all that is read and written within it one step, for every thread and process."""
        with self._connected() as database:
            if database.in_transaction:
                yield database
                return
            with database:
                database.execute("BEGIN IMMEDIATE")
                yield database

    def _open(self, features: FeatureSet | None = None) -> None:
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))  # It holds pictures of people.
        self._database = database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        database.row_factory = sqlite3.Row
        database.create_function("holds", 2, _holds)
        database.execute("PRAGMA secure_delete = ON")
        with database:
            database.execute("BEGIN IMMEDIATE")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            check_version(self.path, version, FORMAT_VERSION)
            if version == 1:
                self._upgrade(features)
            if version < FORMAT_VERSION:
                for statement in (*VERSION_2 * (not version), *FROM_VERSION_2):
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            if version == 1 and features:
                self._mark_correct(features)
            database.execute("SELECT 1 FROM searches")  # It may be another kind of database.
        self._inode = os.stat(self.path).st_ino

    def _upgrade(self, features: FeatureSet | None) -> None:
        """Version 1 named crops by their rows in one feature file."""
        database = self._database
        (fingerprint,) = database.execute("SELECT fingerprint FROM gallery").fetchone()
        if not features or features["gallery"].fingerprint() != fingerprint:
            raise UserError(
                f"{self.path} is from an earlier release, and holds searches of another gallery. "
                "Serve it once with its own feature file, or choose another --log."
            )
        for statement in FROM_VERSION_1:
            database.execute(statement)
        crops, ids = features["gallery"], crop_ids(features["gallery"]).tolist()
        for event, row in database.execute("SELECT id, crop FROM events").fetchall():
            columns = (
                naming(crops, row, ids[row])
                if row >= 0
                else dict.fromkeys(("crop", "path", "features"))
            )
            sql = (
                "UPDATE events SET crop = :crop, path = :path, features = :features WHERE id = :id"
            )
            database.execute(sql, columns | {"id": event})
        by_path = {} if crops.path is None else dict(zip(crops.path.tolist(), ids))
        for search, path in database.execute("SELECT id, path FROM searches").fetchall():
            sql = "UPDATE searches SET crop = ?, model = ? WHERE id = ?"
            database.execute(sql, (by_path.get(path), features.model, search))

    def _mark_correct(self, features: FeatureSet) -> None:
        """Version 1 did not note who was sought, nor which decisions were right."""
        database, crops = self._database, features["gallery"]
        queries = features.splits.get("query") or crops
        if queries.path is None or queries.person is None:
            return
        sought = dict(zip(queries.path.tolist(), queries.person.tolist()))
        for search, path in database.execute("SELECT id, path FROM searches").fetchall():
            sql = "UPDATE searches SET person = ? WHERE id = ?"
            database.execute(sql, (sought.get(path) or None, search))
        rows = dict(zip(crop_ids(crops).tolist(), itertools.count()))
        sql = "SELECT e.id, kind, person, e.crop FROM events e JOIN searches s ON s.id = search"
        for event, kind, person, crop in database.execute(sql).fetchall():
            if crop in rows:
                correct = is_correct(kind, person, crops, rows[crop])
                database.execute("UPDATE events SET correct = ? WHERE id = ?", (correct, event))

    def _query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self._connected() as database:
            return database.execute(sql, values).fetchall()

    def _insert(self, table: str, **columns: Any) -> int:
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self.writing() as database:
            return database.execute(sql, list(columns.values())).lastrowid or 0

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Deleting the file erases the searches, so SQLite must not read on in a deleted one."""
        with self._lock, self._explained():
            is_ours = os.path.exists(self.path) and os.stat(self.path).st_ino == self._inode
            if not (is_ours or self._database.in_transaction):
                self._inode = 0  # A new file may get the old one's.
                self._open()
            yield self._database

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Cannot keep the log in {self.path} ({error}). Nothing in it is lost. Free some "
                "space or check its permissions, or choose another --log."
            ) from error


def naming(crops: Crops, row: int, id: str) -> dict[str, Any]:
    """Return the columns by which an event names a crop."""
    vector = crops.features[row].astype("<f4").tobytes() if id.startswith(OF_VECTOR) else None
    return {"crop": id, "path": cell(crops.path, row), "features": vector}


def is_correct(kind: str, sought: str | None, crops: Crops, row: int) -> bool | None:
    """Judge a decision by the labels. As in scoring, a crop with none is someone else."""
    if not sought or crops.person is None:
        return None
    return (cell(crops.person, row) == sought) == (kind == "confirm")


def _holds(whole: str | None, part: str) -> bool:
    return part.casefold() in (whole or "").casefold()


def _same(stored: bytes, vector: np.ndarray) -> bool:
    old = np.frombuffer(stored, "<f4")
    return old.shape == vector.shape and bool(unit_length(old) @ unit_length(vector) > 0.9999)


def log_beside(features: FeatureSet) -> str:
    """Return where a feature file's log is by default, having moved one of version 1 there."""
    folder, name = os.path.split(features.name)
    folder = "" if files.is_remote(features.name) else os.path.expanduser(folder)
    path = os.path.join(folder, f"console-{os.path.splitext(name)[0]}.sqlite")
    if os.path.exists(path):
        return path
    # Version 1 named a log after the gallery's content, and so lost it at any change.
    old = os.path.join(folder, f"console-{features['gallery'].fingerprint()[:8]}.sqlite")
    if os.path.exists(old):
        Log(old, features)
        os.rename(old, path)
    return path


def decisions_in_force(events: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """Return the decisions that have not been undone."""
    decisions: list[sqlite3.Row] = []
    for event in events:
        if event["kind"] == "undo":
            decisions.pop()
        elif event["kind"] in ("confirm", "reject", "absent"):
            decisions.append(event)
    return decisions
