"""Rounds a convolutional network to 8 bits, with ranges that are measured on the user's crops."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from reid_jax.errors import UserError
from reid_jax.onnx import runtime
from reid_jax.onnx.model import OnnxModel

CROPS = 96  # Two thirds of them set the ranges, and the rest check the result.
MIN_CROPS = 24
MAX_ERROR = 0.12  # Of a feature, as a share of the distance between two crops.
OPERATORS = ("Conv", "Add", "Relu", "MaxPool")


def quantised(model: OnnxModel, pixels: np.ndarray, made_from: str) -> OnnxModel:
    """`made_from` is the fingerprint of the model in float32."""
    if len(pixels) < MIN_CROPS:
        raise UserError(
            f"int8 is calibrated on at least {MIN_CROPS} crops, and there are {len(pixels)}. "
            "Add some, or keep to float32."
        )
    checked, calibrating = pixels[::3], np.delete(pixels, np.s_[::3], axis=0)
    batch = model.fixed_batch or 1
    with tempfile.TemporaryDirectory() as folder:
        simple, rounded = str(Path(folder, "simple.onnx")), str(Path(folder, "rounded.onnx"))
        runtime.session(model.graph, simplify_into=simple)  # It folds batch normalisation.
        proto = onnx.load(simple)
        nodes, name = _trunk(proto.graph, model.name), model.session.get_inputs()[0].name
        feeds = (
            {name: np.resize(calibrating[at : at + batch], (batch, *pixels.shape[1:]))}
            for at in range(0, len(calibrating), batch)
        )
        library = runtime.quantization()
        library.quant_utils.add_pre_process_metadata(proto)
        library.quantize_static(
            proto,
            rounded,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=OPERATORS,
            nodes_to_quantize=nodes,
            activation_type=library.QuantType.QUInt8,
            per_channel=True,
        )
        card = {"size": model.size, "resize": model.card["resize"], "made_from": made_from}
        result = OnnxModel.of(onnx.load(rounded), f"{model.name} in int8", **card)
    _check_near(model, result, checked)
    return result


def _trunk(graph: onnx.GraphProto, name: str) -> list[str]:
    """Name the nodes up to the last convolution, and refuse a network that would gain no speed."""
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    grouped = any(a.name == "group" and a.i > 1 for node in convolutions for a in node.attribute)
    if (
        grouped
        or len(convolutions) < 8
        or any(node.op_type == "DequantizeLinear" for node in graph.node)
    ):
        raise UserError(
            f"int8 would not make {name} faster. It serves networks of plain convolutions, such as "
            "ResNets. Use --precision float32."
        )
    needed: set[str] = set()
    nodes = []
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Conv" or needed.intersection(node.output):
            needed.update(node.input)
            node.name = f"{node.op_type}.{index}"  # Other tools may leave them unnamed.
            nodes += [node.name] * (node.op_type in OPERATORS)
    return nodes


def _check_near(exact: OnnxModel, rounded: OnnxModel, pixels: np.ndarray) -> None:
    before, after = (
        np.concatenate([model(crop[None]) for crop in pixels]) for model in (exact, rounded)
    )
    # The mean squared distance between two crops is twice their variance.
    error = np.sqrt(np.square(after - before).mean(0).sum() / max(2 * before.var(0).sum(), 1e-30))
    if error > MAX_ERROR:
        raise UserError(
            f"In int8, {exact.name} moves a feature by {error:.0%} of the distance between two of "
            f"these crops, and more than {MAX_ERROR:.0%} costs accuracy. Keep to float32."
        )
