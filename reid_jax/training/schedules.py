"""Schedules. Each returns the share of the learning rate that applies at a step, counted from 0."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array


def constant(step: Array, warmup_steps: int = 0, replicas: int = 1) -> Any:
    return jnp.minimum((step + 1) * replicas / warmup_steps, 1) if warmup_steps else 1.0


def cosine(
    step: Array,
    steps: int,
    warmup: float,
    start: float = 0.01,
    end: float = 0.001,
    hold: float = 0.0,
) -> Any:
    """Rise in a line from `start`, and fall to `end`, but not before the share `hold` is over."""
    rising = int(warmup * steps)
    if level := max(int(hold * steps) - rising, 0):
        step = jnp.where(step < rising, step, jnp.maximum(step - level, rising))
    return optax.warmup_cosine_decay_schedule(start, 1, rising, steps - level, end)(step)


def step_decay(
    step: Array,
    steps: int,
    steps_per_epoch: int,
    warmup: float,
    after: Sequence[float],
    factor: float = 0.1,
    warmup_epochs: int = 0,
    start: float = 0.1,
) -> Array:
    """Fall by `factor` after each of those numbers of epochs.

    First rise from `start`: in stairs over `warmup_epochs`, or else in a line over `warmup`.
    """
    epoch = step // steps_per_epoch
    risen = epoch / warmup_epochs if warmup_epochs else step / (warmup * steps) if warmup else 1
    return (start + (1 - start) * jnp.minimum(risen, 1)) * factor ** (
        epoch >= jnp.array(after)
    ).sum()


def paper(step: Array, replicas: int = 1) -> Array:
    """Hold for 15,000 steps, then fall 1,000-fold in 10,000 (arXiv:1807.07295, equation 8)."""
    return 0.001 ** jnp.clip((step * replicas - 15_000) / 10_000, 0, 1)


SCHEDULES: dict[str, Callable[..., Any]] = {
    "constant": constant,
    "cosine": cosine,
    "step": step_decay,
    "paper": paper,
}
