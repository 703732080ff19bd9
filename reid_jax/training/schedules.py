"""Schedules. Each returns the share of the learning rate that applies at a step, counted from 0."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array


def constant(step: Array, warmup_steps: int = 0) -> Any:
    return jnp.minimum((step + 1) / warmup_steps, 1) if warmup_steps else 1.0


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
    steps_per_epoch: int,
    after: Sequence[float],
    factor: float = 0.1,
    warmup_epochs: int = 0,
    start: float = 0.1,
) -> Array:
    """Rise by epochs from `start`, and fall by `factor` after each of those numbers of epochs."""
    epoch = step // steps_per_epoch
    risen = jnp.minimum(epoch / warmup_epochs, 1) if warmup_epochs else 1
    return (start + (1 - start) * risen) * factor ** (epoch >= jnp.array(after)).sum()


def paper(step: Array) -> Array:
    """Hold for 15,000 steps, then fall 1,000-fold in 10,000 (arXiv:1807.07295, equation 8)."""
    return 0.001 ** jnp.clip((step - 15_000) / 10_000, 0, 1)


SCHEDULES: dict[str, Callable[..., Any]] = {
    "constant": constant,
    "cosine": cosine,
    "step": step_decay,
    "paper": paper,
}
