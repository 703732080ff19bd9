"""The content of `results.json`."""

import importlib.metadata
import platform
from typing import Any

from reid_jax import __version__
from reid_jax.evaluation.results import Row

FORMAT_VERSION = 1


def results_content(rows: list[Row], meta: dict[str, Any], **extra: Any) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("numpy", "jax", "flax")}
    versions["reid-jax"] = __version__
    defaults = {"steps_trained": 0, "devices": "cpu"}
    meta = {**defaults, **meta, "versions": {"python": platform.python_version(), **versions}}
    return {"format_version": FORMAT_VERSION, "rows": rows, **extra, "meta": meta}
