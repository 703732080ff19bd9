"""A workdir's stages. Each is stored under a hash of all that it depends on, so none goes stale."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from reid_jax import devices, files

FORMAT_VERSION = 1
DONE = "done.json"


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
        """Every process must ask, and all get one answer."""
        return devices.leader_sees(self.folder / DONE)

    def has_begun(self) -> bool:
        """Say whether an earlier run got as far as training. Every process must ask."""
        return devices.leader_sees(self.checkpoints)

    def finish(self, save: Callable[[files.Path], None] | None = None) -> None:
        """Store the result, and only then mark the stage done and drop its checkpoints."""
        devices.wait_for_hosts()  # Nobody may still be using the checkpoints.
        if devices.is_leader():
            if save:
                save(self.folder)
            marker = {"format_version": FORMAT_VERSION, "inputs": self.inputs}
            files.write_json(self.folder / DONE, marker)
            self.checkpoints.rmtree(missing_ok=True)
        self.is_done()  # The others wait here, until they can see the result.


def inputs_of(folder: files.Path) -> dict[str, Any]:
    """Return what made a stage, or an export of one. Of other models nothing is known."""
    done = folder / DONE
    return files.read_json(done, FORMAT_VERSION)["inputs"] if done.exists() else {}


@contextlib.contextmanager
def claimed(workdir: files.Path) -> Iterator[None]:
    """Keep other runs out. No process goes on until the leader holds the lock."""
    busy = f"Another run is using {workdir}. Wait for it, or choose another --workdir."
    devices.wait_for_hosts()  # A first collective has little patience, and a lock can take long.
    with files.locked(workdir, busy) if devices.is_leader() else contextlib.nullcontext():
        devices.wait_for_hosts()
        yield
