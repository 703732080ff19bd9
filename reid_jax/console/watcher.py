"""Follows a gallery that changes while it is served."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from reid_jax import files
from reid_jax.console.service import ConsoleService
from reid_jax.console.snapshot import Snapshot, model_of
from reid_jax.retrieval.site import Site
from reid_jax.retrieval.store import index, videos
from reid_jax.retrieval.store.stored_gallery import EmptyGallery

SECONDS, AFTER_A_FAILURE = 1, 5  # Between looks.


class Watcher:
    def __init__(self, gallery: files.PathLike | None, open_site: Callable[[], Site]) -> None:
        """Make it before the site is first opened, so that no change falls between the two."""
        # A run's own gallery never changes, and a bucket would charge for every look.
        self._path = files.absolute(gallery) if gallery and not files.is_remote(gallery) else None
        self.open_site, self._loaded = open_site, self._stamp()

    def catch_up(self, service: ConsoleService) -> None:
        """Load a changed gallery. Searches use the old one until the new one is ready."""
        try:
            if (stamp := self._stamp()) != self._loaded:
                self._load(service)
                self._loaded = stamp
            service.snapshot.look_for_missing()
        except Exception as error:  # Whatever it is, operators must learn of it.
            service.problem = f"The gallery has changed, and cannot be loaded. {error}"
            self._loaded = None
            if isinstance(error, EmptyGallery):  # All that the old one holds has been erased.
                service.loaded = None

    @contextlib.contextmanager
    def watching(self, service: ConsoleService) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(AFTER_A_FAILURE if service.problem else SECONDS):
                self.catch_up(service)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _load(self, service: ConsoleService) -> None:
        site, old = self.open_site(), service.loaded
        if old and model_of(site) == old.model:  # Keep the one that has compiled its code.
            site = site._replace(run=old.run)
        snapshot = Snapshot(site)
        snapshot.warm_up(service.method)
        service.switch_to(snapshot)

    def _stamp(self) -> object:
        """A folder gets a new index when a change is whole. A feature file is replaced."""
        with contextlib.suppress(OSError):
            if self._path and os.path.isdir(self._path):
                return sorted(Path(self._path).glob(f"{index.PREFIX}*"))
            return videos.stamp(str(self._path)) if self._path else ""
        return ""
