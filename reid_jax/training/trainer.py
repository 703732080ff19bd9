"""What a task is, and the compiled call that trains it for many steps."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from reid_jax import devices
from reid_jax.data.feeds import Source
from reid_jax.data.samplers import Batch
from reid_jax.training.optimiser import Optimisation

Variables = dict[str, Any]  # Flax collections. Only `params` is optimised.
Metrics = dict[str, Array]


class Task(Protocol):
    name: str
    seed: int
    source: Source

    @property
    def settings(self) -> Optimisation: ...

    def initial_variables(self, key: Array) -> Variables: ...

    def sample(self, step: int) -> Batch: ...

    def loss(
        self, variables: Variables, batch: dict[str, Array], key: Array, step: Array
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        """Return the loss, the collections that changed, and figures to log.

        `batch` is what `sample` gave, with the source's `items` at its `rows`.
        """


@runtime_checkable
class TaskInRounds(Protocol):
    """A task whose batches depend on what it has learned, such as one that clusters its data."""

    round_length: int

    def begin_round(self, variables: Variables, step: int) -> Variables:
        """Return the variables with what the round's batches follow from, for checkpoints."""

    def follow(self, variables: Variables) -> None:
        """Make `sample` give the batches of the round that these variables are in."""


class Validated(NamedTuple):
    variables: Variables  # With anything that the task keeps of its best, for checkpoints.
    scores: dict[str, float]
    stop: bool = False


@runtime_checkable
class ValidatedTask(Protocol):
    """A task that scores held-out people every so many steps, and at its last. 0 is never."""

    validate_every: int

    def validate(self, variables: Variables, step: int) -> Validated: ...


def spread(outputs: Array) -> Array:
    """Return how far a batch's outputs differ, over their size. Logged, it shows a collapse."""
    outputs = lax.stop_gradient(outputs).reshape(len(outputs), -1)
    variation = jnp.square(outputs - outputs[0]).mean()
    return jnp.sqrt(variation / (jnp.square(outputs).mean() + 1e-30))


class State(NamedTuple):
    step: Array
    variables: Variables
    optimiser: Any


class Trainer:
    def __init__(self, task: Task, precision: str = "auto") -> None:
        self.task, self.precision = task, precision
        self._optimiser = task.settings.transformation()
        self.advance = jax.jit(self._advance, donate_argnums=0, out_shardings=devices.replicated())

    def initial_state(self) -> State:
        variables = self.task.initial_variables(jax.random.key(self.task.seed))
        moments = jax.jit(self._optimiser.init)(variables["params"])
        return devices.replicate(State(jnp.zeros((), jnp.int32), variables, moments))

    def _advance(
        self, state: State, table: Array | None, chunk: dict[str, Array], steps: Array
    ) -> tuple[State, Metrics]:
        """Train on a chunk's first `steps` batches, and return the metrics of each.

        `steps` is traced, so a short last chunk needs no second compilation.
        """

        @jax.jit  # So that finding the metrics' names and the loop share one trace.
        def step(state: State, index: Array) -> tuple[State, Metrics]:
            batch = jax.tree.map(lambda batches: batches[index], chunk)
            if table is not None:
                batch["items"] = table[batch["rows"]]
            with devices.matmul_precision(self.precision):
                return self._step(state, batch)

        def body(index: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = step(carry[0], index)
            return state, {name: log.at[index].set(metrics[name]) for name, log in carry[1].items()}

        first = jnp.zeros_like(steps)
        logs = {name: jnp.zeros(len(chunk["rows"])) for name in step.eval_shape(state, first)[1]}
        state, logs = lax.fori_loop(first, steps, body, (state, logs))
        # The last update can spoil the weights though its own loss was finite.
        floats = [leaf for leaf in jax.tree.leaves(state.variables) if leaf.dtype.kind != "i"]
        finite = jnp.isfinite(optax.tree.norm(floats))
        logs["loss"] = logs["loss"].at[steps - 1].add(jnp.where(finite, 0, jnp.nan))
        return state, logs

    def _step(self, state: State, batch: dict[str, Array]) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(self.task.seed), state.step)

        def loss(params: Any) -> tuple[Array, tuple[Variables, Metrics]]:
            variables = {**state.variables, "params": self.task.settings.trainable(params)}
            return self.task.loss(variables, batch, key, state.step)

        params = state.variables["params"]
        (value, (changed, metrics)), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = self._optimiser.update(gradients, state.optimiser, params)
        variables = {**state.variables, **changed, "params": optax.apply_updates(params, updates)}
        metrics = {"loss": value, **metrics, "learning_rate": self.task.settings.rate(state.step)}
        return State(state.step + 1, variables, moments), metrics
