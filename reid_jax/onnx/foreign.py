"""Puts the preprocessing that a user states in front of another tool's ONNX network."""

import json
from typing import Any

import numpy as np
import onnx

from reid_jax import files
from reid_jax.data.images import FILTERS
from reid_jax.errors import UserError, check_choice, listed
from reid_jax.models.backbone import IMAGENET_MEAN, IMAGENET_STD, check_size
from reid_jax.models.stated import stated_beside
from reid_jax.onnx.graph import CHANNELS_FIRST, INPUT, OUTPUT, Graph

# The network gets (pixel / 255 * white - mean) / std, with its colours in the order `channels`.
REQUIRED = {"channels": "rgb", "white": 1.0, "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
OPTIONAL = {"size": (256, 128), "resize": "bilinear", "unit_length": False, "output": "features"}
PREFIX = "reid_jax/"  # Keeps our names apart from the network's.


def with_preprocessing(proto: onnx.ModelProto, path: files.Path) -> dict[str, Any]:
    """Change the graph so that it takes pixels and gives flat features, and return its card."""
    network, stated = proto.graph, stated_beside(path, REQUIRED | OPTIONAL)
    images, channels_first, own_size = _images(network, path)
    required = REQUIRED if all(own_size) else REQUIRED | {"size": OPTIONAL["size"]}
    if missing := [name for name in required if name not in stated]:
        raise UserError(
            f"{path} does not say how its images are prepared, and a guess would give wrong "
            f"results. State its {listed(missing)} in {path}.json. torchreid's networks, for one, "
            f"take {json.dumps(required)}"
        )
    size, resize = stated.get("size", own_size), stated.get("resize", "bilinear")
    check_size(size)
    check_choice(f"channels in {path}.json", stated["channels"], ("rgb", "bgr"))
    check_choice(f"resize in {path}.json", resize, FILTERS)
    if any(own and own != side for own, side in zip(own_size, size)):
        raise UserError(f"{path} takes the size {own_size}, not {size}. Correct {path}.json.")
    if min(stated["white"], *stated["std"]) <= 0:
        raise UserError(f"{path}.json needs a white and a std above 0. Correct it.")
    kind = onnx.helper.tensor_dtype_to_np_dtype(images.type.tensor_type.elem_type)
    mean, std = (np.array(stated[name], np.float32)[:, None, None] for name in ("mean", "std"))
    scale, shift = stated["white"] / 255 / std, mean / std
    levels = np.arange(256) * scale - shift
    if kind.kind in "iu" and (levels.astype(kind) != levels).any():
        raise UserError(
            f"{path} takes {kind}, which cannot hold the values that {path}.json gives. For raw "
            "pixels, state a white of 255, a mean of [0, 0, 0] and a std of [1, 1, 1]."
        )

    graph = Graph(PREFIX)
    x = graph.node("Transpose", PREFIX + INPUT, perm=CHANNELS_FIRST)
    x = graph.node("Gather", x, [2, 1, 0], axis=1) if stated["channels"] == "bgr" else x
    x = graph.node("Cast", x, to=onnx.TensorProto.FLOAT)
    x = graph.node("Sub", graph.node("Mul", x, scale), shift)
    x = x if channels_first else graph.node("Transpose", x, perm=(0, 2, 3, 1))
    graph.node("Cast", x, to=images.type.tensor_type.elem_type)
    graph.nodes[-1].output[0] = images.name
    graph.nodes += network.node
    y = graph.node("Cast", _output(network, stated, path), to=onnx.TensorProto.FLOAT)
    y = graph.node("Flatten", y)
    graph.node("LpNormalization" if stated.get("unit_length") else "Identity", y)
    graph.nodes[-1].output[0] = PREFIX + OUTPUT

    batch = images.type.tensor_type.shape.dim[0].dim_value
    pixels, features = graph.ends(batch if batch > 0 else "batch", size, "width")
    network.input.remove(images)
    network.input.insert(0, pixels)
    for name, values in (("node", graph.nodes), ("output", [features])):
        network.ClearField(name)
        getattr(network, name).extend(values)
    network.initializer.extend(graph.constants)
    proto.ir_version = max(proto.ir_version, 4)  # Before, every constant had to be an input too.
    return {"size": size, "resize": resize}


def _images(network: onnx.GraphProto, path: files.Path) -> tuple[Any, bool, tuple[int, ...]]:
    """Return the input, whether its channels come first, and its size, with 0 for a free side."""
    constants = {each.name for each in network.initializer}
    inputs = [each for each in network.input if each.name not in constants]
    shapes = [[max(d.dim_value, 0) for d in each.type.tensor_type.shape.dim] for each in inputs]
    if len(shapes) != 1 or len(shape := shapes[0]) != 4 or (shape[1] == 3) == (shape[3] == 3):
        raise UserError(
            f"{path} takes inputs of the shapes {shapes}, where 0 is any length. Export it with "
            "one input: [batch, 3, height, width] or [batch, height, width, 3]."
        )
    return inputs[0], shape[1] == 3, tuple(shape[2:] if shape[1] == 3 else shape[1:3])


def _output(network: onnx.GraphProto, stated: dict[str, Any], path: files.Path) -> str:
    names = [each.name for each in network.output]
    if "output" not in stated and len(names) > 1:
        raise UserError(
            f'{path} has the outputs {listed(names)}. Name the feature as "output" in {path}.json.'
        )
    check_choice(f"output in {path}.json", stated.get("output", names[0]), names)
    return stated.get("output", names[0])
