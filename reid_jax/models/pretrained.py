"""Strict import of PyTorch weights: ImageNet trunks, and torchreid's trained ResNets."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from PIL import Image

from reid_jax import files
from reid_jax.errors import UserError, left_out_note, listed
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.torch_file import StateDict, read_safetensors, read_state_dict
from reid_jax.progress import note

Variables = dict[str, Any]

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt", ".t7")
TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
WRAPPERS = re.compile(r"^((module|model|backbone|base|_orig_mod)\.)+")
CLASSIFIER = re.compile(r"(fc|head)\.(weight|bias)|classifier\..*")  # Of any depth.
LAST_LAYER = re.compile(r"(?P<layer>fc|head|classifier(\.\d+)?)\.weight")


def is_weight_file(source: str) -> bool:
    return source.endswith(SUFFIXES) or ".pth.tar-" in source  # torchreid appends the epoch.


def read_weights(source: str) -> StateDict:
    """Read a file, or a Hugging Face model such as `timm/resnet50.tv_in1k`."""
    path = files.absolute(source if is_weight_file(source) else _download(source))
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a weight file, or a Hugging Face name.")
    read = read_safetensors if path.suffix == ".safetensors" else read_state_dict
    weights: StateDict = {}
    for key, array in read(path.read_bytes(), source).items():
        name = WRAPPERS.sub("", key)
        if name in weights and not np.array_equal(weights[name], array):
            raise UserError(f"{source} holds two networks, each with a {name}. Save one alone.")
        if not name.endswith("num_batches_tracked"):
            weights[name] = array
    return weights


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "model.safetensors")
        return cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors")
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        raise UserError(
            f"Cannot download {name} from Hugging Face ({type(error).__name__}). Check the name "
            "and the network, or give a .safetensors or .pth file as backbone.weights."
        ) from error


def import_trunk(variables: Variables, source: str, architecture: Architecture) -> Variables:
    """Return a backbone's variables, with the trunk's taken from ImageNet weights."""
    weights = read_weights(source)
    weights = _without(weights, list(filter(CLASSIFIER.fullmatch, weights)), source)
    wanted = "trunk"
    if architecture.trunk == "alexnet":
        # Only the convolutions carry over, and batch normalisation cancels their biases.
        weights = _without(weights, [key for key in weights if key.endswith(".bias")], source)
        wanted = r"trunk\.features"
    if "pos_embed" in weights and "patch_embed.proj.weight" in weights:
        patch = weights["patch_embed.proj.weight"].shape[-1]
        grid = [side // patch for side in architecture.size]
        weights["pos_embed"] = resize_positions(weights["pos_embed"], *grid)
    return _assign(variables, weights, source, re.compile(wanted).match)


def import_torchreid(path: str) -> tuple[Architecture, Variables]:
    """Read a checkpoint of torchreid's `resnet50` or `resnet50_fc512`."""
    weights = read_weights(path)
    fc512 = "fc.0.weight" in weights
    weights = _without(weights, _classifier(weights, 512 if fc512 else 2048), path)
    architecture = Architecture(
        head="fc512" if fc512 else "plain",
        last_stride=1 if fc512 else 2,
        stored_size=(256, 128),
        unit_length=False,
    )
    images = jax.ShapeDtypeStruct((1, *architecture.size, 3), np.uint8)
    model = Backbone(architecture)
    shapes = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, method="embed"), images)
    return architecture, _assign(shapes, weights, path, bool)


def _classifier(weights: StateDict, width: int) -> list[str]:
    """Return the keys of the linear layers that turn a feature of this width into class scores.

    Any other layer under `classifier` may be where the model's own feature is made.
    """
    layers = [match["layer"] for match in map(LAST_LAYER.fullmatch, weights) if match]
    layers = [layer for layer in layers if weights[f"{layer}.weight"].shape[1:] == (width,)]
    return [key for key in weights if key.rpartition(".")[0] in layers]


def _without(weights: StateDict, keys: list[str], source: str) -> StateDict:
    if keys:
        note(left_out_note(f"weight(s) of {source} that no feature needs", keys))
    return {key: array for key, array in weights.items() if key not in keys}


def resize_positions(positions: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Resample a square grid of position embeddings as timm does: bicubic and antialiased."""
    token, grid = positions[:, :1], positions[0, 1:].astype(np.float32)
    side = math.isqrt(len(grid))
    planes = [
        Image.fromarray(plane.reshape(side, side)).resize((columns, rows), Image.Resampling.BICUBIC)
        for plane in grid.T
    ]
    return np.concatenate(
        [token, np.stack(list(map(np.asarray, planes)), -1).reshape(1, rows * columns, -1)], axis=1
    )


def _assign(
    variables: Variables, weights: StateDict, source: str, wanted: Callable[[str], object]
) -> Variables:
    """Fill every wanted variable and use every weight, or list the keys that do not fit."""
    flat = traverse_util.flatten_dict(variables)
    unused, missing, misshapen = dict(weights), [], []
    for path, variable in flat.items():
        _, *modules, leaf = path
        name = ".".join([*modules, TORCH_LEAVES.get(leaf, leaf)])
        if not wanted(name):
            continue
        key = name.removeprefix("trunk.")
        if key not in unused:
            missing.append(key)
            continue
        array = unused.pop(key)
        if leaf == "kernel":  # From [out, in, ...] to [..., in, out].
            array = np.moveaxis(array, (0, 1), (-1, -2))
        if array.shape != variable.shape:
            misshapen.append(key)
        flat[path] = np.ascontiguousarray(array, np.float32)
    faults = {"Missing": missing, "Unexpected": list(unused), "Of another shape": misshapen}
    if any(faults.values()):
        details = "".join(f"\n  {kind}: {listed(keys)}" for kind, keys in faults.items() if keys)
        raise UserError(f"{source} does not fit this architecture. Choose one that does.{details}")
    return traverse_util.unflatten_dict(flat)
