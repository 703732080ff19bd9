"""Times are seconds. A date counts from 1970 in UTC, and one with no zone is read as UTC."""

import datetime
import decimal
import math
import re
from typing import Any

import numpy as np

from reid_jax.errors import UserError

DATES = (1e8, 1e11)  # Seconds in this range are shown as dates, from 1973 on.
DIGIT_DATE = re.compile(r"20[0-4]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])?\.0")
SERIALS = (36_526, 55_153)  # A spreadsheet's numbers for the days of 2000 to 2050.


def typed(time: str | float | datetime.datetime, what: str) -> float:
    """Return the seconds of a time that a user gave as `what`, by the rule for a CSV's cells."""
    try:
        seconds = Clock().seconds(str(time).strip())
        _check_no_digit_dates(np.array([seconds]))
        return seconds
    except ValueError as error:
        raise UserError(f"{what}: {error}.") from None


def elapsed(time: str | float, what: str) -> float:
    """Do as `typed` does, and also read a player's 1:05 or 1:02:05."""
    if not re.fullmatch(r"\d+(:[0-5]?\d){1,2}(\.\d+)?", text := str(time).strip()):
        return typed(time, what)
    return sum(float(part) * 60**place for place, part in enumerate(text.split(":")[::-1]))


def shown(seconds: float | None) -> str:
    """Return text that `typed` reads back, to the microsecond. An unknown time gives none."""
    if seconds is None or math.isnan(seconds):
        return ""
    if is_date(seconds):
        moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
        return f"{moment:%Y-%m-%dT%H:%M:%S.%f}".rstrip("0").rstrip(".") + "Z"
    return f"{seconds:.6f}".rstrip("0").rstrip(".")


def is_date(seconds: Any) -> Any:
    """Tell dates from seconds into a recording, for a number or an array."""
    return (DATES[0] < seconds) & (seconds < DATES[1])


def comparable(times: np.ndarray, other: float) -> np.ndarray:
    """Mark the known times that are dates if the other is, and else seconds into a recording."""
    return np.isfinite(times) & (is_date(times) == is_date(other))


def within(times: np.ndarray, after: float = -math.inf, before: float = math.inf) -> np.ndarray:
    """Mark the times from `after` up to `before`. Dates and other seconds are never compared."""
    inside = (times >= after) & (times < before)
    for bound in filter(math.isfinite, (after, before)):
        inside &= comparable(times, bound)
    return inside


def as_seconds(times: np.ndarray) -> np.ndarray:
    """Return an array of numbers, dates or text as seconds, with NaN where a time is unknown."""
    if times.dtype.kind in "Mm":
        since = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
        return since / np.timedelta64(1, "s")
    if times.dtype.kind in "iuf":
        if np.isinf(times).any():
            raise ValueError("a time is infinite; use NaN where it is unknown")
        return times.astype(np.float64)
    clock, texts = Clock(), np.strings.strip(times.astype(str)).tolist()
    return np.array([math.nan if t in ("", "nan", "None") else clock.seconds(t) for t in texts])


def check_unit(times: np.ndarray) -> None:
    """Refuse a whole column of a user's times, if they seem not to be seconds."""
    times = times[np.isfinite(times)]
    if not len(times):
        return
    _check_size(times.max())
    _check_no_digit_dates(times)
    # Seconds since midnight lie in the same range, but spread wider and have fewer decimals.
    spread = 1000 if (np.abs(times - times.round(3)) > 1e-7).any() else 10
    if SERIALS[0] <= times.min() <= times.max() < min(SERIALS[1], times.min() + spread):
        raise ValueError(
            f"times such as {times[0]} look like a spreadsheet's date serials, which count days; "
            "format them like 2024-01-31 14:05:00, or if they are seconds count them from 0"
        )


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
        if kind == "seconds":
            _check_digits(text)
            _check_size(seconds)
        if self.kind not in ("", kind):
            raise ValueError(f"the time {text!r} is {kind}, after rows with {self.kind}; use one")
        self.kind = kind
        return seconds


def _check_size(seconds: float) -> None:
    if seconds >= DATES[1]:
        raise ValueError(
            f"the time {seconds:.0f} is too large for seconds; "
            "divide milliseconds by 1000, or write dates like 2024-01-31 14:05:00"
        )


def _check_no_digit_dates(times: np.ndarray) -> None:
    if all(DIGIT_DATE.fullmatch(str(time)) for time in times.tolist()):
        raise ValueError(
            f"the time {times[0]:.0f} could be seconds or a date; write it like 2024-01-31 14:05:00"
        )


def _check_digits(text: str) -> None:
    number = decimal.Decimal(text.replace(",", "."))
    if number > DATES[0] and int(number.as_tuple().exponent) > 2:
        raise ValueError(
            f"the time {text!r} has lost its last digits, as in a spreadsheet's narrow column; "
            "export it again in full"
        )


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
