"""A gallery on disk, which grows and shrinks while its crops keep their ids."""

from reid_jax.retrieval.store.stored_gallery import StoredGallery

__all__ = ["StoredGallery"]
