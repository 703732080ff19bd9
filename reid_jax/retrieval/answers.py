"""A search's result as plain values, which `search --format json` and the HTTP API both give."""

from collections.abc import Sequence
from typing import Any

from reid_jax.retrieval.gallery import Gallery
from reid_jax.retrieval.search import Hit, Search

COLUMNS = ("rank", "person", "camera", "path", "distance", "match", "time", "id")
OF_TRACKS = ("track", "first", "last", "source", "frame", "box")


def hit_columns(gallery: Gallery) -> tuple[str, ...]:
    return COLUMNS + OF_TRACKS * (gallery.crops.track is not None)


def answer(search: Search, camera: str | None, hits: Sequence[Hit]) -> dict[str, Any]:
    columns = hit_columns(search.gallery)
    return {
        "method": search.method,
        "match": hits[0].match if hits else None,
        "threshold": search.threshold(camera),
        "notes": search.notes(),
        "hits": [
            {name: getattr(hit, name) for name in columns} | {"distance": round(hit.distance, 4)}
            for hit in hits
        ],
    }
