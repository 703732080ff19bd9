"""Orbax checkpoints of a stage that is still training."""

import logging
from typing import Any, Self

import jax

from reid_jax import files
from reid_jax.errors import UserError, check_version

FORMAT_VERSION = 1


class Checkpoints:
    """Saves in the background. The last checkpoint is removed only once the next is whole."""

    def __init__(self, folder: files.Path) -> None:
        import orbax.checkpoint as ocp

        for logger in ("absl", "asyncio"):  # On a full disk they log a traceback for every array.
            logging.getLogger(logger).setLevel(logging.CRITICAL)
        self.folder, self._args = folder, ocp.args
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(
            folder, options=options, metadata={"format_version": FORMAT_VERSION}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._write(self._manager.close)

    def latest_step(self) -> int:
        return self._manager.latest_step() or 0

    def restore(self, like: Any) -> Any:
        """Return the latest state, laid out on the devices as `like` is."""
        metadata = self._manager.metadata().custom_metadata or {}
        check_version(self.folder, metadata.get("format_version", 1), FORMAT_VERSION)
        layout = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
        )
        step = self.latest_step()
        try:
            return self._manager.restore(step, args=self._args.StandardRestore(layout))
        except Exception as error:  # Orbax passes on whatever its readers raise.
            raise UserError(
                f"The checkpoint {self.folder / str(step)} cannot be read ({str(error)[:200]}). "
                "Restore it, or remove it to train this stage from the start."
            ) from error

    def save(self, step: int, state: Any) -> None:
        self._write(lambda: self._manager.save(step, args=self._args.StandardSave(state)))

    def _write(self, action: Any) -> None:
        try:
            action()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {str(error)[:200]}. "
                "Free some space, and run the same command to resume."
            ) from error
