"""Turns the traced `embed` of a Flax backbone into ONNX, so that a model is defined only once."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, Literal

from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.convolution import standard_operations
from reid_jax.models.norm import EPSILON
from reid_jax.onnx.graph import BATCH, CHANNELS_FIRST, INPUT, Graph, Tensor, Value, in_order
from reid_jax.onnx.model import NotConvertible

ONE = np.float32(1)
ELEMENTWISE = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "max": "Max",
    "min": "Min",
    "pow": "Pow",
    "neg": "Neg",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "relu": "Relu",
    "abs": "Abs",
    "sign": "Sign",
    "sin": "Sin",
    "cos": "Cos",
    "erf": "Erf",
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
}
# What depends on the weights alone is worked out now. JAX could, but would compile each step.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, **_: a + b,
    "sub": lambda a, b, **_: a - b,
    "mul": lambda a, b, **_: a * b,
    "div": lambda a, b, **_: a / b,
    "rsqrt": lambda a, **_: 1 / np.sqrt(a),
    "convert_element_type": lambda a, new_dtype, **_: a.astype(new_dtype),
    "reshape": lambda a, new_sizes, **_: a.reshape(new_sizes),
}


def to_onnx(architecture: Architecture, variables: dict[str, Any]) -> onnx.ModelProto:
    """Return a graph from uint8 RGB [batch, height, width, 3], at the stored size, to features."""
    pixels = jax.ShapeDtypeStruct((BATCH, *architecture.stored_size, 3), np.uint8)
    with standard_operations():
        embed = functools.partial(Backbone(architecture).apply, method="embed")
        traced = jax.make_jaxpr(embed)(variables, pixels)
    graph = Graph()
    planes = graph.arranged(Tensor(INPUT, in_order(4)), CHANNELS_FIRST)
    inputs: list[Any] = [
        *map(np.asarray, jax.tree.leaves(variables)),
        Tensor(str(planes), CHANNELS_FIRST),
    ]
    (features,) = _convert(graph, traced, inputs)
    output = str(graph.arranged(features, in_order(2)))
    return graph.model(architecture.stored_size, traced.out_avals[0].shape[1], output)


def _convert(graph: Graph, traced: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = traced.jaxpr
    values: dict[Any, Value] = dict(zip(jaxpr.invars, inputs))
    values |= zip(jaxpr.constvars, map(np.asarray, traced.consts))

    def value(variable: Any) -> Value:
        is_literal = isinstance(variable, Literal)
        return np.asarray(variable.val, variable.aval.dtype) if is_literal else values[variable]

    for equation in jaxpr.eqns:
        results = _Step(graph, equation).convert([value(each) for each in equation.invars])
        values |= zip(equation.outvars, results if isinstance(results, list) else [results])
    return [value(each) for each in jaxpr.outvars]


class _Step:
    """One equation. Each public method translates the primitive or jitted function of its name."""

    def __init__(self, graph: Graph, equation: Any) -> None:
        self.graph, self.equation, self.params = graph, equation, equation.params
        self.shapes = [each.aval.shape for each in equation.invars]
        self.shape = equation.outvars[0].aval.shape

    def convert(self, inputs: list[Value]) -> Any:
        primitive = self.equation.primitive
        inner = self.params.get("jaxpr") or self.params.get("call_jaxpr")
        name = self.params["name"] if primitive.name == "jit" else primitive.name
        is_constant = not any(isinstance(each, Tensor) for each in inputs)
        if inner and (is_constant or name not in WHOLE_FUNCTIONS) and primitive.name in CALLS:
            return _convert(self.graph, inner, inputs)
        if is_constant and name != "broadcast_in_dim":
            compute = IN_NUMPY.get(name, primitive.bind)
            return jax.tree.map(np.asarray, compute(*inputs, **self.params))
        if name in ELEMENTWISE:
            return self._alike(ELEMENTWISE[name], *inputs)
        if not hasattr(_Step, name):
            raise NotConvertible(f"The model uses {name}, which reid-jax cannot write as ONNX.")
        return getattr(self, name)(*inputs)

    def _alike(self, operator: str, *inputs: Value, **attributes: Any) -> Tensor:
        """Apply an operator to inputs that are all stored as the first tensor is."""
        order = _first_tensor(inputs).order
        arranged = (self.graph.arranged(each, order) for each in inputs)
        return Tensor(self.graph.node(operator, *arranged, **attributes), order)

    def _on_maps(self, operator: str, maps: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
        planes = self.graph.arranged(maps, CHANNELS_FIRST)
        return Tensor(self.graph.node(operator, planes, *inputs, **attributes), CHANNELS_FIRST)

    def _without(self, operator: str, x: Tensor, axes: Sequence[int], **attributes: Any) -> Tensor:
        """Apply an operator that removes axes."""
        kept = [axis for axis in x.order if axis not in axes]
        name = self.graph.node(operator, x.name, x.stored(axes), **attributes)
        return Tensor(name, tuple(sorted(kept).index(axis) for axis in kept))

    def _sliced(self, x: Tensor, *ranges: tuple[int, int, int, int]) -> Tensor:
        """Each range is an axis, a start, a stop and a step."""
        if not ranges:
            return x
        axes, starts, stops, steps = map(list, zip(*ranges))
        return Tensor(
            self.graph.node("Slice", x.name, starts, stops, x.stored(axes), steps), x.order
        )

    def conv_general_dilated(self, x: Tensor, kernel: np.ndarray) -> Tensor:
        images, weights, outputs = self.params["dimension_numbers"]
        if (images, outputs, self.params["lhs_dilation"]) != (*[CHANNELS_FIRST] * 2, (1, 1)):
            raise NotConvertible("Only plain channels-last convolutions can be written as ONNX.")
        return self._on_maps(
            "Conv",
            x,
            self.graph.arranged(kernel, weights),
            kernel_shape=[self.shapes[1][axis] for axis in weights[2:]],
            strides=self.params["window_strides"],
            pads=_pads(self.params["padding"]),
            dilations=self.params["rhs_dilation"],
            group=self.params["feature_group_count"],
        )

    def reduce_window_max(self, x: Tensor) -> Tensor:
        size, strides = (self.params[name][1:3] for name in ("window_dimensions", "window_strides"))
        pads = _pads(self.params["padding"][1:3])
        return self._on_maps("MaxPool", x, kernel_shape=size, strides=strides, pads=pads)

    def average_pool(self, x: Tensor) -> Tensor:
        return self._on_maps("AveragePool", x, kernel_shape=(2, 2), strides=(2, 2))

    def global_average(self, x: Tensor) -> Tensor:
        return self._on_maps("GlobalAveragePool", x)

    def instance_norm(self, x: Tensor, scale: np.ndarray, bias: np.ndarray) -> Tensor:
        return self._on_maps("InstanceNormalization", x, scale, bias, epsilon=EPSILON)

    def bilinear(self, x: Tensor) -> Tensor:
        sizes = self.graph.shape([self.shape[axis] for axis in CHANNELS_FIRST])
        shrinks = any(new < old for new, old in zip(self.shape, self.shapes[0]))
        options = {"antialias": 1, "exclude_outside": 1} if shrinks else {}
        return self._on_maps("Resize", x, "", "", sizes, mode="linear", **options)

    def dot_general(self, left: Value, right: Value) -> Tensor:
        graph, (summed, shared) = self.graph, self.params["dimension_numbers"]
        free = [
            [axis for axis in range(len(shape)) if axis not in (*summed[side], *shared[side])]
            for side, shape in enumerate(self.shapes)
        ]

        def matrices(side: int, rows: Sequence[int], columns: Sequence[int]) -> Any:
            groups = [*([axis] for axis in shared[side]), rows, columns]
            arranged = graph.arranged((left, right)[side], [a for group in groups for a in group])
            sides = [math.prod(self.shapes[side][axis] for axis in group) for group in groups]
            return graph.reshaped(arranged, sides)

        operands = matrices(0, free[0], summed[0]), matrices(1, summed[1], free[1])
        product = graph.reshaped(graph.node("MatMul", *operands), self.shape)
        return Tensor(str(product), in_order(len(self.shape)))

    def broadcast_in_dim(self, x: Value) -> Value:
        sides = dict(zip(self.params["broadcast_dimensions"], self.shapes[0]))
        thin = tuple(sides.get(axis, 1) for axis in range(len(self.shape)))
        result: Any = self.graph.reshaped(self.graph.arranged(x, in_order(len(sides))), thin)
        if isinstance(x, np.ndarray) and BATCH not in self.shape:
            return np.broadcast_to(result, self.shape)
        if thin != self.shape:
            result = self.graph.node("Expand", result, self.graph.shape(self.shape))
        return Tensor(result, in_order(len(thin)))

    def reshape(self, x: Tensor) -> Tensor:
        flat = self.graph.arranged(x, self.params["dimensions"] or in_order(len(x.order)))
        return Tensor(str(self.graph.reshaped(flat, self.shape)), in_order(len(self.shape)))

    def transpose(self, x: Tensor) -> Tensor:
        return Tensor(x.name, tuple(map(self.params["permutation"].index, x.order)))

    def squeeze(self, x: Tensor) -> Tensor:
        return self._without("Squeeze", x, self.params["dimensions"])

    def reduce_sum(self, x: Tensor) -> Tensor:
        return self._without("ReduceSum", x, self.params["axes"], keepdims=0)

    def reduce_max(self, x: Tensor) -> Tensor:
        return self._without("ReduceMax", x, self.params["axes"], keepdims=0)

    def concatenate(self, *parts: Value) -> Tensor:
        (axis,) = _first_tensor(parts).stored([self.params["dimension"]])
        return self._alike("Concat", *parts, axis=axis)

    def slice(self, x: Tensor) -> Tensor:
        steps = self.params["strides"] or [1] * len(self.shape)
        ranges = zip(self.params["start_indices"], self.params["limit_indices"], steps)
        cut = ((a, *each) for a, each in enumerate(ranges) if self.shape[a] != self.shapes[0][a])
        return self._sliced(x, *cut)

    def rev(self, x: Tensor) -> Tensor:
        return self._sliced(x, *((axis, -1, -(2**31), -1) for axis in self.params["dimensions"]))

    def split(self, x: Tensor) -> list[Tensor]:
        edges = np.cumsum([0, *self.params["sizes"]]).tolist()
        return [self._sliced(x, (self.params["axis"], a, b, 1)) for a, b in pairwise(edges)]

    def unstack(self, x: Tensor) -> list[Tensor]:
        axis = self.params["axis"]
        parts = (self._sliced(x, (axis, at, at + 1, 1)) for at in range(self.shapes[0][axis]))
        return [self._without("Squeeze", part, [axis]) for part in parts]

    def convert_element_type(self, x: Tensor) -> Tensor:
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.params["new_dtype"]))
        return self._alike("Cast", x, to=to)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return x

    copy = stop_gradient

    def select_n(self, which: Value, *cases: Value) -> Tensor:
        if len(cases) != 2:
            raise NotConvertible("Only a choice between two can be written as ONNX.")
        return self._alike("Where", which, *cases[::-1])

    def ne(self, a: Value, b: Value) -> Tensor:
        return self._alike("Not", self._alike("Equal", a, b))

    def integer_pow(self, x: Tensor) -> Tensor:
        return self._alike("Pow", x, np.asarray(self.params["y"], np.float32))

    def log1p(self, x: Tensor) -> Tensor:
        return self._alike("Log", self._alike("Add", x, np.asarray(ONE)))

    def expm1(self, x: Tensor) -> Tensor:
        return self._alike("Sub", self._alike("Exp", x), np.asarray(ONE))

    def square(self, x: Tensor) -> Tensor:
        return self._alike("Mul", x, x)

    def rsqrt(self, x: Tensor) -> Tensor:
        return self._alike("Reciprocal", self._alike("Sqrt", x))

    def erfc(self, x: Tensor) -> Tensor:
        return self._alike("Sub", np.asarray(ONE), self._alike("Erf", x))


CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
# ONNX has one operator for each of these jitted functions. Others are translated step by step.
WHOLE_FUNCTIONS = ("relu", "average_pool", "global_average", "instance_norm", "bilinear")


def _first_tensor(values: Sequence[Value]) -> Tensor:
    return next(each for each in values if isinstance(each, Tensor))


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """ONNX lists every start, and then every end."""
    return [int(amount) for side in zip(*padding) for amount in side]
