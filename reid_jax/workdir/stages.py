"""A workdir's stages. Each is stored under a hash of all that it depends on, so none goes stale."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import filelock

from reid_jax import devices, files
from reid_jax.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Stage:
    workdir: files.Path
    kind: str
    inputs: dict[str, Any]  # Its own settings, its data's fingerprint, and its upstream stage.

    @property
    def name(self) -> str:
        return f"{self.kind}-{files.digest(self.inputs)}"

    @property
    def folder(self) -> files.Path:
        return self.workdir / "stages" / self.name

    @property
    def checkpoints(self) -> files.Path:
        return self.folder / "checkpoints"

    def is_done(self) -> bool:
        return (self.folder / "done.json").exists()

    def finish(self, save: Callable[[files.Path], None] | None = None) -> None:
        """Store the result, and only then mark the stage done and drop its checkpoints."""
        devices.wait_for_hosts()  # Nobody may still be about to ask `is_done`.
        if devices.is_leader():
            if save:
                save(self.folder)
            marker = {"format_version": FORMAT_VERSION, "inputs": self.inputs}
            files.write_json(self.folder / "done.json", marker)
            self.checkpoints.rmtree(missing_ok=True)
        devices.wait_for_hosts()


@contextlib.contextmanager
def claimed(workdir: files.Path) -> Iterator[None]:
    """Keep other runs out. The lock ends with the process, however it dies."""
    if files.is_remote(workdir) or not devices.is_leader():
        yield
        return
    workdir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workdir / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another run is using {workdir}. Wait for it, or choose another --workdir."
        ) from None
    try:
        yield
    finally:
        lock.release()
