"""One search as the log holds it, and all that follows from the log alone."""

import functools
import sqlite3

from reid_jax.retrieval.log import Log, decisions_in_force

# Events that say where the operator is, and change nothing of the search.
PRESENCE = ("look", "active", "pause")


class Record:
    def __init__(self, log: Log, number: int) -> None:
        self.number, self.start, self.events = number, log.search(number), log.events(number)

    @property
    def revision(self) -> str:
        """It changes with the search. The time tells it from that number in a deleted log."""
        return f"{self.start['at']}/{sum(event['kind'] not in PRESENCE for event in self.events)}"

    @property
    def method(self) -> str:
        chosen = [event["method"] for event in self.events if event["kind"] == "method"]
        return chosen[-1] if chosen else self.start["method"]

    @property
    def is_paused(self) -> bool:
        kinds = [event["kind"] for event in self.events if event["kind"] != "active"]
        return kinds[-1:] == ["pause"]

    @functools.cached_property
    def in_force(self) -> list[sqlite3.Row]:
        return decisions_in_force(self.events)

    @functools.cached_property
    def decisions(self) -> list[sqlite3.Row]:
        """Those in force, with one state for each camera: a confirmation outweighs "not here"."""
        named = [event for event in self.in_force if event["crop"] or event["kind"] == "absent"]
        settled = {event["camera"] for event in named if event["kind"] == "confirm"}
        standing = []
        for event in named:
            if event["kind"] == "absent":
                if event["camera"] in settled:
                    continue
                settled.add(event["camera"])
            standing.append(event)
        return standing

    @functools.cached_property
    def status(self) -> dict[str, str]:
        """Each settled camera's: `seen` or `absent`."""
        words = {"confirm": "seen", "absent": "absent"}
        decided = {e["camera"]: words[e["kind"]] for e in self.decisions if e["kind"] in words}
        return ({self.start["camera"]: "seen"} if self.start["camera"] else {}) | decided

    def next_camera(self, cameras: list[str]) -> str:
        """Return the first that is still open, after the one that was settled last."""
        settled = [event["camera"] for event in self.in_force if event["kind"] != "reject"]
        after = next((cameras.index(name) + 1 for name in settled[::-1] if name in cameras), 0)
        in_turn = cameras[after:] + cameras[:after]
        return next((name for name in in_turn if name not in self.status), in_turn[-1])
