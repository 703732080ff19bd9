"""Runs a component inside a Flax module, whether it is a module itself or a plain function."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from reid_jax.components import Part


def apply_module(part: Part, name: str, /, *inputs: Any, **offered: Any) -> Any:
    """Make the module that a class or a function gives, and call it under that name."""
    made = part.made(**offered)
    if isinstance(made.target, nn.Module):
        made = dataclasses.replace(made, target=made.target.copy(name=name))
    return made(*inputs, **offered)


def apply_part(part: Part, name: str, /, *inputs: Any, **offered: Any) -> Any:
    """A class is a module to make and call. A function is called, and may make layers."""
    return (
        apply_module(part, name, *inputs, **offered) if part.is_class else part(*inputs, **offered)
    )


def drop_path(module: nn.Module, branch: Array, rate: float, train: bool) -> Array:
    """Drop a residual branch for some images (Huang et al., arXiv:1603.09382)."""
    if not (train and rate):
        return branch
    shape = (len(branch),) + (1,) * (branch.ndim - 1)
    kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, shape)
    return branch * (kept / (1 - rate)).astype(branch.dtype)
