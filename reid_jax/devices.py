"""The devices and hosts of a run: one mesh, whose single axis splits each batch."""

import contextlib
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from reid_jax import files
from reid_jax.errors import UserError, check_choice

HEARTBEAT_SECONDS = 7  # A process that is silent for so long ends the job. JAX's own limit is 100.


def join_hosts() -> None:
    """Join the other processes of a job, if a launcher set REID_JAX_COORDINATOR."""
    coordinator = os.environ.get("REID_JAX_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    # The fit loop saves on SIGTERM itself, so JAX's service must leave the signal alone.
    jax.config.update("jax_enable_preemption_service", False)
    heartbeat = int(os.environ.get("REID_JAX_HEARTBEAT_SECONDS", HEARTBEAT_SECONDS))
    if coordinator == "auto":  # Cloud TPU knows its own hosts.
        jax.distributed.initialize(heartbeat_timeout_seconds=heartbeat)
        return
    local = os.environ.get("REID_JAX_LOCAL_DEVICES")
    jax.distributed.initialize(
        coordinator,
        num_processes=int(os.environ["REID_JAX_PROCESSES"]),
        process_id=int(os.environ["REID_JAX_PROCESS_ID"]),
        local_device_ids=[int(device) for device in local.split(",")] if local else None,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=heartbeat,
        # By default it listens on every interface, which a job on one machine does not need.
        coordinator_bind_address=coordinator if coordinator.startswith("127.") else None,
    )


def cache_compiled_code() -> None:
    """Keep compiled code in the user's cache, unless JAX has been given a folder for it."""
    # GPU processes share out the autotuning, and only the first writes the cache. Where each host
    # has its own, the first would skip a compilation in which the others wait for it.
    if jax.distributed.is_initialized() and jax.default_backend() == "gpu":
        return
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_leader() -> bool:
    """Say whether this is the one process that writes."""
    return jax.process_index() == 0


def on_any_host(*flags: bool) -> list[bool]:
    """Wait for every process, and return which flags are set on any of them."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def wait_for_hosts() -> None:
    on_any_host(True)


def from_leader(tree: Any) -> Any:
    """Give every process the leader's arrays. The others pass any of the same shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def leader_sees(path: files.Path) -> bool:
    """Give every process the leader's answer to whether a file exists, and then the file too."""
    exists = on_any_host(is_leader() and path.exists())[0]
    if exists and not is_leader():
        files.await_visible(path)
    return exists


def compute_dtype(precision: str) -> Any:
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision == "auto":  # On many CPUs bfloat16 is emulated, and far slower.
        precision = "float32" if on_cpu() else "bfloat16"
    return jnp.dtype(precision)


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `float32` means all of its bits.

    Left alone, a GPU rounds the operands of float32 products to TF32, and a TPU to bfloat16.
    """
    if precision == "float32" and not on_cpu():
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def _sharding(*axes: str | None) -> NamedSharding:
    by_host = sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.array(by_host), ("batch",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*axes))


def replicated() -> NamedSharding:
    return _sharding()


def replicate(tree: Any) -> Any:
    """Copy arrays that every process holds to every device."""
    sharding = replicated()
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree
    )


def check_batch(size: int) -> None:
    if size % jax.device_count():
        raise UserError(
            f"A batch of {size} cannot be split over {jax.device_count()} devices. "
            "Choose a batch size that is a multiple of the device count."
        )


def host_share(batches: np.ndarray) -> np.ndarray:
    """Return this process's part of [batches, batch, ...]."""
    return np.split(batches, jax.process_count(), axis=1)[jax.process_index()]


def shard(share: np.ndarray) -> jax.Array:
    """Join each process's share into one [batches, batch, ...] array, split along the batch."""
    return jax.make_array_from_process_local_data(_sharding(None, "batch"), share)


def describe() -> str:
    kind = jax.devices()[0].device_kind
    return f"{jax.device_count()} x {kind} in {jax.process_count()} process(es)"
