"""The one fit loop: feeding, logging, checkpoints and preemption."""

import contextlib
import importlib.util
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from reid_jax import devices, files
from reid_jax.data.feeds import Feed
from reid_jax.errors import UserError, check_range
from reid_jax.hosts import PREEMPTED
from reid_jax.progress import note, progress_bar
from reid_jax.training.trainer import State, Task, TaskInRounds, Trainer, ValidatedTask, Variables
from reid_jax.workdir.checkpoints import Checkpoints
from reid_jax.workdir.stages import Stage

NO_SPREAD, COLLAPSED_STEPS = 1e-5, 50  # A task has collapsed after that many steps under it.
SHOWN = ("loss", "accuracy", "people", "validation/mAP")  # Beside the progress bar.


class Collapsed(UserError):
    """A network gives the same output for every input, and can learn no more."""


@dataclass(frozen=True)
class Loop:
    """How a run proceeds. Apart from `precision`, none of it changes the result."""

    # `auto` is bfloat16 on accelerators, and float32 on CPUs. The GRU and the Siamese network have
    # no bfloat16 form: short of `float32`, they use the accelerator's fast float32 products.
    precision: str = "auto"
    log_every: int = 0  # Steps per compiled call. 0 is 10 on CPUs, and 50 on accelerators.
    save_seconds: float = 120.0  # Between checkpoints.
    profile: bool = False  # Trace each stage's second call, which is the first not to compile.

    def __post_init__(self) -> None:
        check_range("train", self, log_every=(0, 10_000), save_seconds=(0, math.inf))

    @property
    def chunk_length(self) -> int:
        return self.log_every or (10 if devices.on_cpu() else 50)

    def float32_key(self) -> dict[str, str]:
        """Return what the precision adds to the key of a network that has no bfloat16 form."""
        is_exact = self.precision == "float32" and not devices.on_cpu()
        return {"precision": "float32"} if is_exact else {}


def fit(
    task: Task,
    stage: Stage,
    loop: Loop,
    feed: str = "auto",
    stop_below: float = -math.inf,
    title: str = "",
) -> tuple[Variables, int]:
    """Train from the stage's last checkpoint. Return the variables, and the steps taken now.

    Training ends early once the mean loss between two log lines is under `stop_below`.
    `title` names the run in TensorBoard.
    """
    trainer, total, length = Trainer(task, loop.precision), task.settings.steps, loop.chunk_length
    board = stage.workdir / "tensorboard" / title / stage.name
    with (
        _noticing_sigterm() as preempted,
        Checkpoints(stage.checkpoints) as checkpoints,
        _curves(board) as log,
    ):
        state = trainer.initial_state()
        first = step = checkpoints.latest_step
        if first:
            state = checkpoints.restore(state)
            note(f"Resuming {task.name} from step {first:,}.")
        batches, chunk, saved_at = None, None, time.monotonic()
        watch, latest, calls = _Watch(task), dict[str, float](), itertools.count()
        with progress_bar(task.name, total, "step", first) as bar:
            while step < total:
                if batches is None or chunk is None:
                    state, end = _round(task, state, step)
                    end = int(min(end, _next_validation(task, step)))
                    batches = batches or Feed(feed, task.source, task.sample, length)
                    chunks = batches.chunks(range(step, end, length))
                    chunk = next(chunks)
                steps = min(length, end - step)
                traced = loop.profile and next(calls) == (0 if steps == total - first else 1)
                with jax.profiler.trace(str(board)) if traced else contextlib.nullcontext():
                    state, logs = trainer.advance(state, batches.table, chunk, np.int32(steps))
                    chunk = next(chunks, None)  # Prepared while the devices work.
                    logs = {name: values[:steps] for name, values in jax.device_get(logs).items()}
                checkpoints.check()
                watch.check(logs, step, checkpoints.latest_step)
                step += steps
                state, scores, finished = _validated(task, state, step)
                figures = {name: float(values.mean()) for name, values in logs.items()} | scores
                log(step, figures)
                latest |= {name: figures[name] for name in SHOWN if name in figures}
                bar.set_postfix(latest, refresh=False)
                bar.update(steps)
                if finished or figures["loss"] < stop_below:
                    break
                due = time.monotonic() - saved_at >= loop.save_seconds
                stop, due = devices.on_any_host(preempted.is_set(), due)
                if stop or due:
                    checkpoints.save(step, state)
                    saved_at = time.monotonic()
                if stop:
                    note(f"Stopping {task.name} at step {step:,}. The same command resumes it.")
                    raise SystemExit(PREEMPTED)
    return jax.device_get(state.variables), step - first


def _round(task: Task, state: State, step: int) -> tuple[State, int]:
    """Begin or resume a step's round, and return where it ends. Most tasks have one round."""
    if not isinstance(task, TaskInRounds):
        return state, task.settings.steps
    variables = jax.device_get(state.variables)
    if step % task.round_length == 0:
        variables = task.begin_round(variables, step)
        state = state._replace(variables=devices.replicate(variables))
    task.follow(variables)
    return state, min(step - step % task.round_length + task.round_length, task.settings.steps)


def _next_validation(task: Task, step: int) -> float:
    if not (isinstance(task, ValidatedTask) and task.validate_every):
        return math.inf
    return min(step - step % task.validate_every + task.validate_every, task.settings.steps)


def _validated(task: Task, state: State, step: int) -> tuple[State, dict[str, float], bool]:
    """Validate if it is due. Return the scores too, and whether the task has finished early."""
    if not isinstance(task, ValidatedTask) or step != _next_validation(task, step - 1):
        return state, {}, False
    variables, scores, stop = task.validate(before := jax.device_get(state.variables), step)
    if variables is not before:
        state = state._replace(variables=devices.replicate(variables))
    return state, {f"validation/{name}": score for name, score in scores.items()}, stop


class _Watch:
    """Stops a training that can learn no more."""

    def __init__(self, task: Task) -> None:
        self.task, self.flat_steps = task, 0

    def check(self, logs: dict[str, np.ndarray], start: int, saved: int) -> None:
        name, finite = self.task.name, np.isfinite(logs["loss"])
        kept = f"The checkpoint of step {saved:,} is kept." if saved else "Nothing was saved."
        mend = f"{kept} Try a learning rate below {self.task.settings.learning_rate:g}"
        if not finite.all():
            step = start + int(finite.argmin()) + 1
            raise UserError(f"The {name}'s loss turned NaN at step {step:,}. {mend}.")
        for step, each in enumerate(logs.get("spread", ()), start + 1):
            self.flat_steps = self.flat_steps + 1 if each < NO_SPREAD else 0
            if self.flat_steps == COLLAPSED_STEPS:
                raise Collapsed(
                    f"The {name} has collapsed: since step {step - COLLAPSED_STEPS + 1:,} it has "
                    "given the same output for every input, as when large steps kill its units. "
                    f"{mend}, a longer warm-up, or less decay."
                )


@contextlib.contextmanager
def _noticing_sigterm() -> Iterator[threading.Event]:
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _curves(folder: files.Path) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Give a function that adds points to TensorBoard curves."""
    if not (devices.is_leader() and importlib.util.find_spec("tensorboardX")):  # A bare host.
        yield lambda step, values: None
        return
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder)) as writer:

        def log(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log
