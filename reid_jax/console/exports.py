"""A search's decisions as CSV for a spreadsheet, and as JSON, which is exact."""

import datetime
import sqlite3
from typing import Any

from reid_jax import files
from reid_jax.console.record import PRESENCE, Record
from reid_jax.console.snapshot import TELLING
from reid_jax.footage import boxes
from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.search import hit_at

FORMAT_VERSION = 1
COLUMNS = ("decision", "camera", "time", "path", "person", "rank", "decided_at")
OF_TRACKS = ("track", "first", "last", "frame", "box")


def as_csv(record: Record, gallery: Gallery, blind: bool) -> str:
    columns = COLUMNS + OF_TRACKS * (gallery.crops.track is not None)
    rows = [row | {"box": boxes.text(row["box"] or ())} for row in _rows(record, gallery, blind)]
    return files.csv_text([columns, *([row[name] for name in columns] for row in rows)])


def as_json(record: Record, gallery: Gallery, blind: bool) -> dict[str, Any]:
    """`history` also has what was undone or outweighed."""
    history = [
        {"action": event["kind"], "at": _stamp(event["at"]), "id": event["crop"]}
        | {name: event[name] for name in ("operator", "camera", "rank")}
        | {"method": None if blind else event["method"]}
        for event in record.events
        if event["kind"] not in PRESENCE
    ]
    return {
        "format_version": FORMAT_VERSION,
        "search": record.number,
        "name": record.start["name"],
        "owner": record.start["owner"],
        "method": None if blind else record.method,
        "decisions": _rows(record, gallery, blind),
        "history": history,
    }


def _rows(record: Record, gallery: Gallery, blind: bool) -> list[dict[str, Any]]:
    def row(decision: str, logged: sqlite3.Row) -> dict[str, Any]:
        found = gallery.row_of(logged["crop"])
        known = {} if found is None else hit_at(gallery, found)._asdict()
        return {name: known.get(name) for name in (*COLUMNS, "id", *OF_TRACKS, "source")} | {
            "decision": decision,
            "camera": logged["camera"],
            "path": known.get("path", logged["path"]),
            "id": logged["crop"],
            "decided_at": _stamp(logged["at"]),
        }

    start = record.start
    rows = [row("query", start) | {"time": start["time"], "person": None, "rank": None}]
    rows += [row(event["kind"], event) | {"rank": event["rank"]} for event in record.decisions]
    return [{k: None if blind and k in TELLING else v for k, v in each.items()} for each in rows]


def _stamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")
