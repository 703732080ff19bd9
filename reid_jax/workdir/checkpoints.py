"""Orbax checkpoints of a stage that is still training."""

import logging
from typing import Any, Self

import jax

from reid_jax import devices, files
from reid_jax.errors import UserError, check_version

FORMAT_VERSION = 1


class Checkpoints:
    """Saves in the background. The last checkpoint is removed only once the next is whole."""

    def __init__(self, folder: files.Path) -> None:
        import orbax.checkpoint as ocp

        for logger in ("absl", "asyncio"):  # On a full disk they log a traceback for every array.
            logging.getLogger(logger).setLevel(logging.CRITICAL)
        self.folder, self._args = folder, ocp.args
        if devices.is_leader():
            folder.mkdir(parents=True, exist_ok=True)
        devices.leader_sees(folder)  # Or NFS might remember that Orbax looked too early.
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and jax.process_count() > 1:
            return  # A save under way needs every process, and may never end. The last one stands.
        self._write(self._manager.close)

    def latest_step(self) -> int:
        return self._manager.latest_step() or 0

    def restore(self, like: Any) -> Any:
        """Return the latest state, laid out on the devices as `like` is."""
        layout = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
        )
        step = self.latest_step()
        try:
            metadata = self._manager.metadata(step).custom_metadata or {}
            check_version(self.folder, metadata.get("format_version", 1), FORMAT_VERSION)
            return self._manager.restore(step, args=self._args.StandardRestore(layout))
        except UserError:
            raise
        except Exception as error:  # Orbax passes on whatever its readers raise.
            raise UserError(
                f"The checkpoint {self.folder / str(step)} cannot be read ({str(error)[:200]}). "
                "Restore it, or remove it to train this stage from the start."
            ) from error

    def save(self, step: int, state: Any) -> None:
        # The version goes with each step. Orbax's metadata for a whole run needs an empty folder
        # first, which a bucket cannot have, and there it is swept up as an unfinished save.
        arguments, metadata = self._args.StandardSave(state), {"format_version": FORMAT_VERSION}
        self._write(lambda: self._manager.save(step, args=arguments, custom_metadata=metadata))

    def _write(self, action: Any) -> None:
        try:
            action()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {str(error)[:200]}. "
                "Free some space, and run the same command to resume."
            ) from error
