"""What an experiment returns."""

from dataclasses import dataclass, field
from typing import Any

from reid_jax.evaluation.results import Row
from reid_jax.report.sections import Section


@dataclass(frozen=True)
class Outcome:
    finding: str  # One sentence, which opens the report.
    rows: list[Row]
    sections: list[Section]
    skipped_queries: int = 0
    extra: dict[str, Any] = field(default_factory=dict)  # More keys for results.json.
    files: dict[str, str] = field(default_factory=dict)  # More files to write beside it, by name.
