"""Builds an ONNX graph from tensors that keep JAX's axis numbers, however ONNX stores them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Models are traced at this batch size. It is prime, so a length that it divides holds the batch.
BATCH = 7919
CHANNELS_FIRST = (0, 3, 1, 2)
INPUT, OUTPUT = "pixels", "features"
OPSET, IR_VERSION = 18, 8


class Tensor(NamedTuple):
    name: str
    order: tuple[int, ...]  # JAX's axes, as they are stored. So convolutions need no transposes.

    def stored(self, axes: Sequence[int]) -> list[int]:
        return [self.order.index(axis) for axis in axes]


Value = Tensor | np.ndarray  # An array does not depend on the pixels.


def in_order(rank: int) -> tuple[int, ...]:
    return tuple(range(rank))


class Graph:
    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator, and return its output's name. Inputs are names or constants."""
        name = f"{self.prefix}{operator}_{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def arranged(self, value: Value, order: Sequence[int]) -> str | np.ndarray:
        """Return the value with its axes stored in this order."""
        if isinstance(value, np.ndarray):
            return value.transpose(order) if value.ndim else value
        if value.order == tuple(order):
            return value.name
        return self.node("Transpose", value.name, perm=value.stored(order))

    def reshaped(self, value: str | np.ndarray, shape: Sequence[int]) -> str | np.ndarray:
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        return self.node("Reshape", value, [side if side % BATCH else -1 for side in shape])

    def shape(self, sides: Sequence[int]) -> str:
        """Return a shape in which the batch has its size at run time."""
        batch = self.node("Shape", INPUT, end=1)
        return self.node("Concat", *(batch if s == BATCH else [s] for s in sides), axis=0)

    def ends(self, batch: int | str, size: Sequence[int], width: int | str) -> tuple[Any, Any]:
        """Describe the input and the output. A name stands for a length that is not fixed."""
        describe, kinds = helper.make_tensor_value_info, onnx.TensorProto
        return (
            describe(self.prefix + INPUT, kinds.UINT8, [batch, *size, 3]),
            describe(self.prefix + OUTPUT, kinds.FLOAT, [batch, width]),
        )

    def model(self, size: Sequence[int], width: int, output: str) -> onnx.ModelProto:
        self.nodes.append(helper.make_node("Identity", [output], [OUTPUT]))
        pixels, features = self.ends("batch", size, width)
        return helper.make_model(
            helper.make_graph(self.nodes, "embed", [pixels], [features], self.constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="reid-jax",
        )

    def _constant(self, value: Any) -> str:
        name = f"{self.prefix}constant_{len(self.constants)}"
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        self.constants.append(numpy_helper.from_array(array, name))
        return name
