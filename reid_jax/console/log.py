"""The console's log, in SQLite. Nothing is ever changed in it: a search is its events, replayed."""

import os
import sqlite3
import threading
import time
from typing import Any

from reid_jax.errors import UserError, check_version

FORMAT_VERSION = 1
SCHEMA = """
CREATE TABLE IF NOT EXISTS gallery (fingerprint TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS searches (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, method TEXT NOT NULL, study INTEGER NOT NULL,
    features BLOB NOT NULL, picture BLOB NOT NULL, camera TEXT NOT NULL, time REAL, path TEXT
);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, search INTEGER NOT NULL REFERENCES searches,
    kind TEXT NOT NULL, camera TEXT, row INTEGER, rank INTEGER, page INTEGER, method TEXT
);
CREATE INDEX IF NOT EXISTS events_by_search ON events (search);
"""


class Log:
    def __init__(self, path: str, fingerprint: str) -> None:
        self.path = path
        self.lock = threading.RLock()  # Hold it to read and then write as one step.
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # It holds pictures of people.
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.row_factory = sqlite3.Row
            check_version(path, self._query("PRAGMA user_version")[0][0], FORMAT_VERSION)
            self._database.executescript(f"{SCHEMA} PRAGMA user_version = {FORMAT_VERSION};")
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Cannot keep the log in {path} ({error}). Choose another --log."
            ) from error
        if not self._query("SELECT * FROM gallery"):
            self._insert("gallery", fingerprint=fingerprint)
        if self._query("SELECT fingerprint FROM gallery")[0][0] != fingerprint:
            raise UserError(f"{path} holds searches of another gallery. Choose another --log.")

    def add_search(self, **columns: Any) -> int:
        return self._insert("searches", at=time.time(), **columns)

    def add_event(self, search: int, **columns: Any) -> None:
        self._insert("events", at=time.time(), search=search, **columns)

    def search(self, search: int) -> sqlite3.Row:
        found = self._query("SELECT * FROM searches WHERE id = ?", search)
        if not found:
            raise UserError(f"There is no search {search}.")
        return found[0]

    def latest(self, count: int) -> list[sqlite3.Row]:
        return self._query("SELECT id, at FROM searches ORDER BY id DESC LIMIT ?", count)

    def studied(self) -> list[sqlite3.Row]:
        return self._query("SELECT id, at, method FROM searches WHERE study ORDER BY id")

    def events(self, search: int) -> list[sqlite3.Row]:
        return self._query("SELECT * FROM events WHERE search = ? ORDER BY id", search)

    def _query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self.lock:
            return self._database.execute(sql, values).fetchall()

    def _insert(self, table: str, **columns: Any) -> int:
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self.lock, self._database:
            return self._database.execute(sql, list(columns.values())).lastrowid or 0


def decisions_in_force(events: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """Return the decisions that have not been undone."""
    decisions: list[sqlite3.Row] = []
    for event in events:
        if event["kind"] == "undo":
            decisions.pop()
        elif event["kind"] in ("confirm", "reject", "absent"):
            decisions.append(event)
    return decisions
