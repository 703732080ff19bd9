"""Cloud Storage: its one client, and a lock for a place that has no file locks."""

import contextlib
import functools
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from reid_jax.errors import UserError, import_extra
from reid_jax.progress import note

RENEW_SECONDS = 3.0  # Cloud Storage allows an object one write a second.
LEASE_SECONDS = 20.0  # A lock that goes unrenewed for so long has no living holder.


@functools.cache
def filesystem() -> Any:
    """Return gcsfs. Call this before any path is used, as paths take their settings from it."""
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    gcsfs = import_extra("gcsfs", "gcs")
    import fsspec.config

    # A cached listing hides for ever what another process, or TensorStore, writes after it.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return gcsfs.GCSFileSystem()


class Lease(NamedTuple):
    holder: str
    generation: int  # The store changes it at every write. It is 0 for an absent object.


@contextlib.contextmanager
def locked(path: str, busy: str) -> Iterator[None]:
    """Hold a lease on an object, and renew it in the background."""
    holder = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex[:8]}"
    try:
        acquired = _acquire(path, holder)
    except Exception as error:  # Each of gcsfs's transports and credentials has its own.
        raise UserError(
            f"Cannot write {path} ({type(error).__name__}: {error}). "
            "Check that the bucket exists, and that your credentials may write to it."
        ) from error
    if not acquired:
        raise UserError(busy)
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(path, holder, released), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception):  # Left behind, it only runs out.
            if _read(path).holder == holder:
                filesystem().rm_file(path)


def _acquire(path: str, holder: str) -> bool:
    """Watch for a renewal, and do not read the lease's age: that way no clocks need agree."""
    first = lease = _read(path)
    if lease.generation:
        note(f"{path} is held by {lease.holder}. Waiting up to {LEASE_SECONDS:g} s for it to end.")
    deadline = time.monotonic() + LEASE_SECONDS
    while lease.generation and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 3)
        lease = _read(path)
        if lease.generation not in (0, first.generation):
            return False
    return _replace(path, lease, holder)


def _renew(path: str, holder: str, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with contextlib.suppress(Exception):  # The network may be back for the next turn.
            lease = _read(path)
            if lease.holder != holder:  # If it is gone, the other has come and finished.
                note(
                    f"Error: {lease.holder or 'Another run'} took {path} while this process was "
                    "stalled or cut off. Let that one finish."
                )
                os._exit(1)  # To unwind would be to write over the new holder's work.
            _replace(path, lease, holder)


def _read(path: str) -> Lease:
    try:
        info = filesystem().info(path)
    except FileNotFoundError:
        return Lease("", 0)
    return Lease(info.get("metadata", {}).get("holder", "an unknown run"), int(info["generation"]))


def _replace(path: str, lease: Lease, holder: str) -> bool:
    """Write the lease unless it has changed since it was read, and say whether it is ours."""
    from gcsfs.retry import GenerationMismatchError

    # A retry of our own write is refused too, so only reading it back can tell.
    with contextlib.suppress(FileExistsError, GenerationMismatchError):
        filesystem().pipe_file(
            path, b"", metadata={"holder": holder}, if_generation_match=lease.generation
        )
    return _read(path).holder == holder
