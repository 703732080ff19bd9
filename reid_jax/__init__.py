"""Person re-identification in JAX and Flax. docs/api.md describes the names here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reid_jax.components import allow_import
    from reid_jax.data.images import from_bgr
    from reid_jax.errors import UserError
    from reid_jax.evaluation.score import score
    from reid_jax.features import Crops, FeatureSet
    from reid_jax.footage.scenes import Scene
    from reid_jax.matching.people import find_people
    from reid_jax.retrieval.gallery import Gallery
    from reid_jax.retrieval.run import Run
    from reid_jax.retrieval.search import Search
    from reid_jax.retrieval.store import StoredGallery

__version__ = "0.1.0"
__all__ = [
    "Crops",
    "FeatureSet",
    "Gallery",
    "Run",
    "Scene",
    "Search",
    "StoredGallery",
    "UserError",
    "allow_import",
    "find_people",
    "from_bgr",
    "score",
]

_MODULES = {
    "Crops": "features",
    "FeatureSet": "features",
    "Gallery": "retrieval.gallery",
    "Run": "retrieval.run",
    "Scene": "footage.scenes",
    "Search": "retrieval.search",
    "StoredGallery": "retrieval.store",
    "UserError": "errors",
    "allow_import": "components",
    "find_people": "matching.people",
    "from_bgr": "data.images",
    "score": "evaluation.score",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that scoring and the command line start without JAX."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
