"""Strict import of PyTorch weights: ImageNet trunks, and other tools' re-ID checkpoints."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util
from PIL import Image

from reid_jax import files
from reid_jax.data.images import Size
from reid_jax.errors import UserError, left_out_note, listed
from reid_jax.models import families
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.stated import stated_beside
from reid_jax.models.torch_file import StateDict, read_safetensors, read_state_dict
from reid_jax.models.transformers_names import with_timm_names
from reid_jax.progress import note_once

Variables = dict[str, Any]

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt", ".t7")
TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
WRAPPERS = re.compile(r"^((module|model|backbone|base|_orig_mod)\.)+")
CLASSIFIER = re.compile(r"(fc|head)\.(weight|bias)|classifier\..*")  # Of any depth.
# The recipes' weights, as they were measured. Another name takes NAME@REVISION, or its latest.
REVISIONS = {
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}


def is_weight_file(source: str) -> bool:
    return source.endswith(SUFFIXES) or ".pth.tar-" in source  # torchreid appends the epoch.


def read_weights(source: str) -> StateDict:
    """Read a file, or a Hugging Face model such as `timm/resnet50.tv_in1k`."""
    return _unwrapped(_read(source), source)


def fingerprint(source: str) -> str:
    """Return what tells these weights from any others. A pinned name needs no download for it."""
    if source in REVISIONS:
        return f"{source}@{REVISIONS[source]}"
    return files.digest(_path(source).read_bytes())


def _path(source: str) -> files.Path:
    path = files.absolute(source if is_weight_file(source) else _download(source))
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a weight file, or a Hugging Face name.")
    return path


def _read(source: str) -> StateDict:
    path = _path(source)
    read = read_safetensors if path.suffix == ".safetensors" else read_state_dict
    return read(path.read_bytes(), source)


def _unwrapped(saved: StateDict, source: str) -> StateDict:
    weights: StateDict = {}
    for key, array in saved.items():
        name = WRAPPERS.sub("", key)
        if name in weights and not np.array_equal(weights[name], array):
            raise UserError(f"{source} holds two networks, each with a {name}. Save one alone.")
        if not name.endswith("num_batches_tracked"):
            weights[name] = array
    return weights


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, asked = name.partition("@")
    file, revision = (repository, "model.safetensors"), asked or REVISIONS.get(repository)
    try:
        cached = try_to_load_from_cache(*file, revision=revision)
        return cached if isinstance(cached, str) else hf_hub_download(*file, revision=revision)
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        raise UserError(
            f"Cannot download {name} from Hugging Face ({type(error).__name__}). Check the name "
            "and the network, or give a .safetensors or .pth file as backbone.weights."
        ) from error


def import_trunk(variables: Variables, source: str, architecture: Architecture) -> Variables:
    """Return a backbone's variables, with the trunk's taken from ImageNet weights."""
    weights = with_timm_names(read_weights(source))
    weights = _without(weights, list(filter(CLASSIFIER.fullmatch, weights)), source)
    wanted = "trunk"
    if architecture.trunk == "alexnet":
        # Only the convolutions carry over, and batch normalisation cancels their biases.
        weights = _without(weights, [key for key in weights if key.endswith(".bias")], source)
        wanted = r"trunk\.features"
    if not any(key.startswith("NL_") for key in weights):
        wanted += r"(?!\.NL_)"  # New non-local blocks start by adding nothing.
    if architecture.ibn and not any(".IN." in key for key in weights):
        weights = _as_ibn(weights)
    if "pos_embed" in weights and "patch_embed.proj.weight" in weights:
        side = math.isqrt(weights["pos_embed"].shape[1] - 1)
        grid = patch_grid(architecture)
        weights["pos_embed"] = resize_positions(weights["pos_embed"], (side, side), grid)
    variables, faults = _assigned(variables, weights, re.compile(wanted).match)
    if faults:
        raise UserError(f"{source} does not fit this architecture. Choose one that does.{faults}")
    return variables


def _as_ibn(weights: StateDict) -> StateDict:
    """Share out a plain ResNet's batch normalisations between the two halves of IBN."""
    shared = dict(weights)
    for key in weights:
        if found := re.fullmatch(r"(layer[123]\.\d+\.bn1)\.(\w+)", key):
            first, shared[found.expand(r"\1.BN.\2")] = np.split(shared.pop(key), 2)
            shared |= {found.expand(r"\1.IN.\2"): first} if "running" not in key else {}
    return shared


def import_checkpoint(path: str) -> tuple[Architecture, Variables]:
    """Read another tool's re-ID model, with whatever `PATH.json` states about it."""
    known = "".join(f"\n  - {family}" for family in families.KNOWN)
    mend = f"Export it to ONNX, or give a checkpoint of:{known}"
    if not (found := recognised(path)):
        raise UserError(f"{path} fits no re-ID model that reid-jax knows. {mend}")
    examples = dataclasses.asdict(Architecture(stored_size=(256, 128)))
    stated = stated_beside(
        path, examples | {"camera": 0} if "sie_embed" in found.weights else examples
    )
    weights = found.weights
    if "sie_embed" in weights:
        if "camera" not in stated:
            note_once(
                f"{path} has an embedding for each camera that it trained on. Using their mean."
            )
        weights = families.with_camera(weights, stated.pop("camera", None), path)
    architecture = Architecture(**found.architecture | stated)
    architecture = dataclasses.replace(
        architecture, stored_size=architecture.stored_size or architecture.size
    )
    shapes = Backbone(architecture).shapes()
    needed = {_torch_name(each) for each in traverse_util.flatten_dict(shapes)}
    spare = [key for key in weights if re.fullmatch(found.spare, key) and key not in needed]
    variables, faults = _assigned(shapes, _without(weights, spare, path), bool)
    if faults:
        raise UserError(f"{path} looks like {found.family}, but does not fit it.{faults}\n{mend}")
    if assumed := [f"{n} {getattr(architecture, n)}" for n in found.assumed if n not in stated]:
        note_once(
            f"Read {path} as {found.family}, with its usual {', '.join(assumed)}. "
            f"If it was trained otherwise, say so in {path}.json."
        )
    return architecture, variables


def recognised(path: str) -> families.Recognised | None:
    saved = _read(path)
    return families.recognise(_unwrapped(saved, path), list(saved))


def _without(weights: StateDict, keys: list[str], source: str) -> StateDict:
    if keys:
        note_once(left_out_note(f"weight(s) of {source} that no feature needs", keys))
    return {key: array for key, array in weights.items() if key not in keys}


def patch_grid(architecture: Architecture) -> Size:
    """Return a transformer's rows and columns of patches."""
    patch = 14 if architecture.trunk.startswith("dinov2") else 16
    return tuple(
        (side - patch) // (architecture.patch_stride or patch) + 1 for side in architecture.size
    )


def resize_positions(positions: np.ndarray, old: Size, new: Size) -> np.ndarray:
    """Resample a grid of position embeddings as timm does: bicubic and antialiased."""
    token, grid = positions[:, :1], positions[0, 1:].astype(np.float32)
    planes = [
        Image.fromarray(plane.reshape(old)).resize((new[1], new[0]), Image.Resampling.BICUBIC)
        for plane in grid.T
    ]
    return np.concatenate(
        [token, np.stack(list(map(np.asarray, planes)), -1).reshape(1, math.prod(new), -1)], axis=1
    )


def _torch_name(path: tuple[str, ...]) -> str:
    _, *modules, leaf = path
    return ".".join([*modules, TORCH_LEAVES.get(leaf, leaf)])


def _assigned(
    variables: Variables, weights: StateDict, wanted: Callable[[str], object]
) -> tuple[Variables, str]:
    """Fill every wanted variable and use every weight. Also list the keys that do not fit."""
    flat = traverse_util.flatten_dict(variables)
    unused, missing, misshapen = dict(weights), [], []
    for path, variable in flat.items():
        name = _torch_name(path)
        if not wanted(name):
            continue
        key = name.removeprefix("trunk.")
        if key not in unused:
            missing.append(key)
            continue
        array = unused.pop(key)
        if path[-1] == "kernel" and array.ndim > 1:  # From [out, in, ...] to [..., in, out].
            array = np.moveaxis(array, (0, 1), (-1, -2))
        if array.shape != variable.shape:
            misshapen.append(key)
        flat[path] = np.ascontiguousarray(array, np.float32)
    faults = {"Missing": missing, "Unexpected": list(unused), "Of another shape": misshapen}
    details = "".join(f"\n  {kind}: {listed(keys)}" for kind, keys in faults.items() if keys)
    return traverse_util.unflatten_dict(flat), details
