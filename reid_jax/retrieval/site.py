"""What `search` and `serve` work on: a model, and a gallery folder or a feature file."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.features import Crops
from reid_jax.models import published
from reid_jax.retrieval.gallery import FALSE_MATCH_RATE, Gallery
from reid_jax.retrieval.log import Log, log_beside
from reid_jax.retrieval.run import Run
from reid_jax.retrieval.store import StoredGallery

if TYPE_CHECKING:
    from reid_jax.footage.detectors import Detector


class Site(NamedTuple):
    run: Run
    gallery: Gallery
    queries: Crops | None  # A feature file's own.
    log: Callable[[str | None], Log]  # Opens the console's log, at a path or where it belongs.
    stored: StoredGallery | None = None

    def detector(self, named: str | None = None, size: int | None = None) -> Detector:
        """Load the one that is named, or else a gallery folder's own, or else the default."""
        from reid_jax.footage.detectors import load

        return (self.stored.own.detector if self.stored else load)(named, size)


def open_site(
    model: files.PathLike | None,
    gallery: files.PathLike | None,
    root: str | None = None,
    false_match_rate: float = FALSE_MATCH_RATE,
) -> Site:
    if gallery and not files.absolute(gallery).exists():
        raise UserError(f"{gallery} does not exist. Give a gallery folder, or a feature file.")
    if gallery and files.absolute(gallery).is_dir():
        if root:
            raise UserError(f"{gallery} holds its own pictures. Leave --root out.")
        stored = StoredGallery(gallery)
        run = stored.own.in_its_precision(Run.load(model)) if model else stored.model
        return Site(run, stored.open(run, false_match_rate), None, stored.log, stored)
    if not (model or gallery):
        raise UserError("Give --gallery, or as --model a run, whose own gallery is then searched.")
    if not (model or published.path_of(published.DEFAULT).exists()):
        raise UserError(f"Give the model that made {gallery} as --model.")
    run = Run.load(model).as_used_for(gallery) if gallery else Run.load(model)
    features = run.features(gallery)
    return Site(
        run,
        run.gallery(features, false_match_rate, root),
        features.splits.get("query"),
        lambda path: Log(path or log_beside(features), features),
    )
