"""How the verbs write a row's times and box in a table or a CSV."""

from typing import Any

TIMES = ("time", "first", "last", "until")


def as_text(row: dict[str, Any]) -> dict[str, Any]:
    from reid_jax import times

    shown = {name: times.shown(row[name]) for name in TIMES if name in row}
    return row | shown | ({"box": ",".join(map(str, row["box"]))} if row.get("box") else {})
