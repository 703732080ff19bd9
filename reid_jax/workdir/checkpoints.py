"""Orbax checkpoints of a stage that is still training."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax

from reid_jax import devices, files
from reid_jax.errors import UserError, check_version

FORMAT_VERSION = 1


class Checkpoints:
    """Saves in the background. The last checkpoint is removed only once the next is whole.

    Every process holds the whole state, so the leader alone reads and writes it. A save that
    processes share would leave the others waiting for minutes when one's part of it fails.
    """

    def __init__(self, folder: files.Path) -> None:
        import orbax.checkpoint as ocp

        for logger in ("absl", "asyncio"):  # On a full disk they log a traceback for every array.
            logging.getLogger(logger).setLevel(logging.CRITICAL)
        self.folder, self._args, step = folder, ocp.args, 0
        self._writer, self._saving = ThreadPoolExecutor(1), Future[None]()
        self._saving.set_result(None)
        if devices.is_leader():
            folder.mkdir(parents=True, exist_ok=True)
            options = ocp.CheckpointManagerOptions(
                max_to_keep=1,
                create=False,
                cleanup_tmp_directories=True,
                enable_async_checkpointing=False,
                multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
            )
            self._manager = ocp.CheckpointManager(folder, options=options)
            step = self._manager.latest_step() or 0
        self.latest_step = int(devices.from_leader(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and jax.process_count() > 1:
            return  # The others must hear of it now. The last whole checkpoint stands.
        self._writer.shutdown()
        self._saving.result()
        if devices.is_leader():
            self._manager.close()

    def restore(self, like: Any) -> Any:
        """Return the latest state on every device. It has the shapes of `like`."""
        like = jax.device_get(like)
        state = self._read(like) if devices.is_leader() else like
        return devices.replicate(devices.from_leader(state))

    def save(self, step: int, state: Any) -> None:
        self.latest_step = step
        if devices.is_leader():
            self._saving.result()
            # A copy, as on a CPU the next step writes over the arrays that `device_get` gives.
            copy = jax.tree.map(lambda leaf: leaf.copy(), jax.device_get(state))
            self._saving = self._writer.submit(self._write, step, copy)

    def check(self) -> None:
        """Raise the error of a save that has failed in the background."""
        if self._saving.done():
            self._saving.result()

    def _read(self, like: Any) -> Any:
        step = self.latest_step
        try:
            metadata = self._manager.metadata(step).custom_metadata or {}
            check_version(self.folder, metadata.get("format_version", 1), FORMAT_VERSION)
            return self._manager.restore(step, args=self._args.StandardRestore(like))
        except UserError:
            raise
        except Exception as error:  # Orbax passes on whatever its readers raise.
            raise UserError(
                f"The checkpoint {self.folder / str(step)} cannot be read ({str(error)[:200]}). "
                "Restore it, or remove it to train this stage from the start."
            ) from error

    def _write(self, step: int, state: Any) -> None:
        # The version goes with each step. Orbax's metadata for a whole run needs an empty folder
        # first, which a bucket cannot have, and there it is swept up as an unfinished save.
        arguments, metadata = self._args.StandardSave(state), {"format_version": FORMAT_VERSION}
        try:
            self._manager.save(step, args=arguments, custom_metadata=metadata)
        except Exception as error:  # TensorStore and each bucket client raise their own kinds.
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {str(error)[:600]}. "
                "Free some space or check its permissions, and run the same command to resume."
            ) from error
