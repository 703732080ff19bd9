"""The fusion paper's user study: which arm a search gets, and what each of its steps measures."""

import collections
import math
import random
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reid_jax.console.record import Record
from reid_jax.retrieval.log import Log, decisions_in_force

NO_FUSION = "single"
# A page reports every few seconds while it is in use, so a silence this long is a pause.
IDLE_SECONDS = 60


class Step(NamedTuple):
    """One confirmation."""

    number: int  # From 1, within its search.
    seconds: float  # Of active time, since the start or the camera that was settled before.
    list_length: int | None
    correct: bool | None  # None where the query has no label.


def next_arm(log: Log, method: str, operator: str) -> str:
    """Return the method or `NO_FUSION`: the one that this operator has worked with less.

    A tie is drawn by lot, so that nobody can tell the arm from the order.
    """
    worked = collections.Counter(
        search["method"]
        for search in log.studied()
        if (search["compares"], search["owner"] or "") == (method, operator)
        and is_worked(decisions_in_force(log.events(search["id"])))
    )
    return min(random.sample([method, NO_FUSION], 2), key=worked.__getitem__)


def is_worked(decisions: Sequence[sqlite3.Row]) -> bool:
    """Tell a search in which some camera was settled from one that was abandoned."""
    return any(event["kind"] != "reject" for event in decisions)


def steps(record: Record) -> Iterator[Step]:
    clock, since, number = _active_seconds(record), 0.0, 0
    rejects: list[sqlite3.Row] = []
    for event in record.in_force:
        if event["kind"] == "reject":
            rejects.append(event)
            continue
        if event["kind"] == "confirm":
            number += 1
            correct = None if event["correct"] is None else bool(event["correct"])
            yield Step(number, clock[event["id"]] - since, _list_length(event, rejects), correct)
            rejects = [each for each in rejects if each["camera"] != event["camera"]]
        since = clock[event["id"]]


def _active_seconds(record: Record) -> dict[int, float]:
    """Return the time that had been spent on the search at each event."""
    clock, total, last, is_paused = {}, 0.0, record.start["at"], False
    longest = IDLE_SECONDS if record.start["has_heartbeat"] else math.inf
    for event in record.events:
        if not is_paused and 0 <= event["at"] - last < longest:
            total += event["at"] - last
        clock[event["id"]], last = total, event["at"]
        is_paused = is_paused if event["kind"] == "active" else event["kind"] == "pause"
    return clock


def _list_length(confirmation: sqlite3.Row, rejects: Sequence[sqlite3.Row]) -> int | None:
    """Return the confirmed crop's rank as it was before rejecting others moved it up."""
    rank = confirmation["rank"]
    for reject in reversed(rejects) if rank else ():
        rank += reject["camera"] == confirmation["camera"] and (reject["rank"] or 1) <= rank
    return rank
