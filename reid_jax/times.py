"""Times are seconds. A date counts from 1970 in UTC, and one with no zone is read as UTC."""

import datetime
import math
import re

from reid_jax.errors import UserError

DATES = (1e8, 1e11)  # Seconds in this range are shown as dates, from 1973 on.


def typed(time: str | float | datetime.datetime, what: str) -> float:
    """Return the seconds of a time that a user gave as `what`, by the rule for a CSV's cells."""
    try:
        return Clock().seconds(str(time).strip())
    except ValueError as error:
        raise UserError(f"{what}: {error}.") from None


def shown(seconds: float | None) -> str:
    """Return text that `typed` reads back, to the microsecond. An unknown time gives none."""
    if seconds is None or math.isnan(seconds):
        return ""
    if DATES[0] < seconds < DATES[1]:
        moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        return f"{moment:%Y-%m-%dT%H:%M:%S.%f}".rstrip("0").rstrip(".") + "Z"
    return f"{seconds:.6f}".rstrip("0").rstrip(".")


class Clock:
    """Reads a column of times, which must all be of one kind to be comparable."""

    def __init__(self) -> None:
        self.kind = ""

    def seconds(self, text: str) -> float:
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"the comma in the time {text!r} is ambiguous; use a decimal point")
        try:
            kind, seconds = "seconds", float(text.replace(",", "."))
        except ValueError:
            kind, seconds = _date(text)
        if not math.isfinite(seconds):
            raise ValueError(f"the time is {text!r}; leave the cell empty if it is unknown")
        if self.kind not in ("", kind):
            raise ValueError(f"the time {text!r} is {kind}, after rows with {self.kind}; use one")
        self.kind = kind
        return seconds


def _date(text: str) -> tuple[str, float]:
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the time {text!r} is neither seconds nor ISO 8601; write it like 2024-01-31 14:05:00"
        ) from None
    if moment.tzinfo:
        return "a date with a time zone", moment.timestamp()
    return "a date with no time zone", moment.replace(tzinfo=datetime.UTC).timestamp()
