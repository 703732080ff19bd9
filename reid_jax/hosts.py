"""When one process of a job fails, all end at once, with its message.

Left alone, it would wait minutes at JAX's shutdown barrier, and the others in their next
collective. A killed process can say nothing: JAX's heartbeat finds it (see `devices.join_hosts`).
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import jax
from jax._src.distributed import global_state  # JAX has no public name for its key-value store.

from reid_jax import devices
from reid_jax.errors import UserError, listed, printable

FAILED, ENDED = "reid_jax/failed/", "reid_jax/ended/"
POLL_SECONDS = 0.25
ANSWER_SECONDS = 3.0  # How long the leader, which holds the store, waits for the rest to read it.
PREEMPTED = 128 + signal.SIGTERM  # The processes agree on this exit, so it is no failure.


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Join the job's other processes, if there are any, and end as soon as one of them fails."""
    devices.join_hosts()
    if not jax.distributed.is_initialized():
        yield
        return
    watch = _Watch()
    watch.start()
    try:
        yield
        devices.wait_for_hosts()  # The leader may yet fail, as it writes the results.
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code == PREEMPTED):
            watch.fail(error)
        raise
    finally:
        watch.stop()


class _Watch(threading.Thread):
    """Looks out for a failure. It is a thread because nothing interrupts a collective."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        assert global_state.client
        self._store, self._process = global_state.client, global_state.process_id
        self._stopped, self._ending = threading.Event(), threading.Lock()

    def run(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX reports a lost leader itself.
            while not self._stopped.wait(POLL_SECONDS):
                if failures := self._store.key_value_dir_get(FAILED):
                    self._end(failures[0][1])

    def stop(self) -> None:
        self._stopped.set()
        self.join()

    def fail(self, error: BaseException) -> NoReturn:
        cause = str(error) if isinstance(error, UserError | OSError) else _traceback(error)
        message = printable(f"Error: Process {self._process} failed. {cause}")
        # Only the first failure is stored. The later ones follow from it.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(f"{FAILED}first", message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            message = self._store.key_value_try_get(f"{FAILED}first")
        self._end(message)

    def _end(self, message: str) -> NoReturn:
        self._ending.acquire()  # Both threads may come here.
        try:
            print(message, file=sys.stderr, flush=True)
            self._store.key_value_set(f"{ENDED}{self._process}", str(self._process))
            if self._process == 0 and (silent := self._await_the_rest()):
                lost = f"No answer from process {listed(silent)}, which was killed or cut off."
                print(f"Error: {lost} The same command resumes.", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(1)

    def _await_the_rest(self) -> list[int]:
        """Return the processes that have not ended in time."""
        silent, deadline = set(range(global_state.num_processes)), time.monotonic() + ANSWER_SECONDS
        while silent and time.monotonic() < deadline:
            silent -= {int(process) for _, process in self._store.key_value_dir_get(ENDED)}
            time.sleep(POLL_SECONDS)  # Also after the last answer, so that it is gone before us.
        return sorted(silent)


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
