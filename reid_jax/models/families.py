"""Recognises other tools' re-ID checkpoints from their keys, each with its own preprocessing."""

import re
from typing import Any, NamedTuple

import numpy as np

from reid_jax.errors import UserError
from reid_jax.models.torch_file import StateDict
from reid_jax.models.trunks import OSNET_WIDTHS

KNOWN = (
    "torchreid's OSNet at every width, with IBN and AIN",
    "torchreid's ResNets",
    "the Bag of Tricks on a ResNet, with or without IBN",
    "layumi's baseline on ResNet-50, with or without IBN",
    "fast-reid's BoT, AGW and SBS on a ResNet, with or without IBN",
    "the ViTs of TransReID, TransReID-SSL and PersonViT",
)
# The sizes and patch strides of TransReID's configs. A count of patches tells them apart.
VIT_SHAPES = [
    (size, stride) for size in ((256, 128), (384, 128), (256, 256)) for stride in (16, 14, 12, 11)
]
CAMERA_WEIGHT = 3.0  # TransReID's SIE_COE.


class Recognised(NamedTuple):
    family: str
    architecture: dict[str, Any]  # Where it differs from the defaults.
    assumed: tuple[str, ...]  # What the tool lets its user change, and the file does not record.
    weights: StateDict  # Under our modules' names.
    spare: str  # A pattern of the keys that the feature may do without.


def recognise(weights: StateDict, wrapped_keys: list[str]) -> Recognised | None:
    """`wrapped_keys` are the keys as saved, with prefixes such as `base.`."""
    if "conv1.conv.weight" in weights:
        return _osnet(weights)
    if "patch_embed.proj.weight" in weights and "bottleneck.weight" in weights:
        return _transreid(weights)
    if "layer4.0.conv1.weight" not in weights:
        return None

    def saved(pattern: str) -> bool:
        return any(re.fullmatch(rf"(module\.)?{pattern}", key) for key in wrapped_keys)

    if any(key.startswith("heads.") for key in weights):
        return _fast_reid(weights)
    if any(key.startswith("classifier.add_block.") for key in weights):
        return _layumi(weights)
    if "bottleneck.weight" in weights or (saved(r"base\.conv1.*") and saved(r"classifier\..*")):
        return _bag_of_tricks(weights)
    return _torchreid_resnet(weights)


def is_trunk_alone(recognised: Recognised) -> bool:
    """Say whether it is a ResNet with nothing on top, as ImageNet weights are too."""
    return recognised.family == "torchreid's ResNet" and recognised.architecture["head"] == "plain"


def with_camera(weights: StateDict, camera: int | None, source: str) -> StateDict:
    """Add one camera's embedding of TransReID to the positions, or else the mean of them all."""
    weights = dict(weights)
    cameras = weights.pop("sie_embed").astype(np.float32)
    if camera is not None and camera not in range(len(cameras)):
        raise UserError(f"{source} knows the cameras 0 to {len(cameras) - 1}, and not {camera!r}.")
    chosen = cameras.mean(0) if camera is None else cameras[camera]
    return weights | {"pos_embed": weights["pos_embed"] + CAMERA_WEIGHT * chosen}


def _osnet(weights: StateDict) -> Recognised:
    width = len(weights["conv1.conv.weight"]) / 64
    name = next((name for name, each in OSNET_WIDTHS.items() if each == width), "x1_0")
    ain = "pool2.0.conv.weight" in weights
    variant = "ain_" if ain else "ibn_" * ("conv2.0.IN.weight" in weights)
    if ain:
        streams = {rf"\.conv2\.{n}\.layers\.": f".conv2{'abcd'[n]}." for n in range(4)}
        renames = streams | {r"conv2a\.0": "conv2a", r"^pool(\d)": r"conv\1.2"}
        weights = _renamed(weights, renames)
    # torchreid's model zoo compares AIN's features by cosine, and the others' as they are.
    architecture = {"trunk": f"osnet_{variant}{name}", "head": "fc512", "unit_length": ain}
    architecture["head_width"] = len(weights.get("fc.0.weight", range(512)))
    return Recognised("torchreid's OSNet", architecture, (), weights, r"classifier\.(weight|bias)")


def _torchreid_resnet(weights: StateDict) -> Recognised:
    fc512 = "fc.0.weight" in weights
    architecture = _resnet(weights) | {
        "head": "fc512" if fc512 else "plain",
        "last_stride": 1 if fc512 else 2,
        "unit_length": False,
    }
    # Only a layer that takes the feature is a classifier. Any other may be where it is made.
    width = 2048 if "layer4.0.conv3.weight" in weights and not fc512 else 512
    layers = [
        re.escape(key.removesuffix(".weight"))
        for key, array in weights.items()
        if re.fullmatch(r"(fc|head|classifier(\.\d+)?)\.weight", key)
        and array.shape[1:] == (width,)
    ]
    spare = rf"({'|'.join(layers)})\.(weight|bias)"
    return Recognised("torchreid's ResNet", architecture, (), weights, spare)


def _bag_of_tricks(weights: StateDict) -> Recognised:
    architecture, neck = _resnet(weights), "bottleneck.weight" in weights
    architecture |= {
        "stem": "standard" if architecture["ibn"] else "no_relu",
        "head": "bn" if neck else "plain",
        "last_stride": 1 if neck else 2,
    }
    weights = _renamed(weights, {r"^bottleneck\.": "neck."})
    spare = r"(fc|classifier)\.(weight|bias)|neck\..*"
    return Recognised("the Bag of Tricks", architecture, ("size", "last_stride"), weights, spare)


def _layumi(weights: StateDict) -> Recognised:
    first = weights.get("classifier.add_block.0.weight", np.zeros(1))
    linear = first.ndim == 2
    architecture = _resnet(weights) | {"resize": "bicubic", "flip_average": True}
    architecture |= {"head": "fc_bn", "head_width": len(first)} if linear else {"head": "bn"}
    # The trunk keeps its ImageNet classifier, under the name that our head has.
    head = {r"^classifier\.add_block": "fc"} if linear else {r"^classifier\.add_block\.0": "neck"}
    spare = r"(fc|classifier\.classifier\.0)\.(weight|bias)"
    weights = _renamed(weights, head)
    return Recognised("layumi's baseline", architecture, ("last_stride",), weights, spare)


def _fast_reid(weights: StateDict) -> Recognised:
    weights = dict(weights)
    non_local, learned_power = "NL_2.0.g.weight" in weights, "heads.pool_layer.p" in weights
    architecture = _resnet(weights) | {
        "stem": "ceil_pool",
        "last_stride": 1,
        "non_local": non_local,
        "pooling": "gem" if non_local or learned_power else "average",
        "size": (384, 128) if learned_power else (256, 128),
        "resize": "bicubic",
        "head": "bn",
    }
    for name in ("mean", "std"):  # Older releases save them, for pixels that run to 255.
        if (values := weights.pop(f"pixel_{name}", None)) is not None:
            architecture[name] = tuple(round(float(each) / 255, 6) for each in values.ravel())
    if architecture["pooling"] == "gem":  # AGW's power is fixed, and so not saved.
        weights["pool.p"] = weights.pop("heads.pool_layer.p", np.full(1, 3.0))
    renames = {r"^heads\.(bottleneck\.0|bnneck)": "neck"}
    if (reduction := weights.get("heads.bottleneck.0.weight", np.zeros(1))).ndim == 4:
        architecture |= {"head": "fc_bn", "head_width": len(reduction)}
        weights["heads.bottleneck.0.weight"] = reduction[..., 0, 0]
        weights["fc.0.bias"] = np.zeros(len(reduction))
        renames = {r"^heads\.bottleneck": "fc"}
    family = "SBS" if learned_power else "AGW" if non_local else "BoT"
    spare = r"heads\.(classifier\.)?weight|pool\.p"
    assumed = ("size", "last_stride", "pooling")
    return Recognised(
        f"fast-reid's {family}", architecture, assumed, _renamed(weights, renames), spare
    )


def _transreid(weights: StateDict) -> Recognised:
    _, tokens, width = weights["pos_embed"].shape
    fits = (
        {"size": size, "patch_stride": stride % 16}
        for size, stride in VIT_SHAPES
        if np.prod([(side - 16) // stride + 1 for side in size]) == tokens - 1
    )
    jigsaw = "b2.1.weight" in weights
    architecture = next(fits, {}) | {
        "trunk": {192: "vit_tiny", 384: "vit_small"}.get(width, "vit_base"),
        "stem": "convolutional" if "patch_embed.conv.0.weight" in weights else "standard",
        "jigsaw": jigsaw,
        "head": "plain",  # All of its configs search with the feature before the neck.
        "mean": (0.5,) * 3,
        "std": (0.5,) * 3,
    }
    renames = {r"^bottleneck\.": "neck."}
    if jigsaw:  # Two copies of the last block take its place.
        renames |= {r"^(blocks\.11|norm)\.": r"replaced.\1.", r"^b2\.": "jigsaw."}
        renames |= {r"^b1\.0": "blocks.11", r"^b1\.1": "norm"}
    spare = r"(fc|classifier(_\d)?|neck|bottleneck_\d|replaced)\..*"
    assumed = ("size", "mean", "head")
    return Recognised("TransReID's ViT", architecture, assumed, _renamed(weights, renames), spare)


def _resnet(weights: StateDict) -> dict[str, Any]:
    def has(key: str) -> bool:
        return f"{key}.weight" in weights

    if has("layer1.0.conv3"):
        depth = 101 if has("layer3.6.conv1") else 50
    else:
        depth = 34 if has("layer3.2.conv1") else 18
    return {"trunk": f"resnet{depth}", "ibn": has("layer1.0.bn1.IN")}


def _renamed(weights: StateDict, renames: dict[str, str]) -> StateDict:
    """Apply each pattern in turn to every key."""
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, key): array for key, array in weights.items()}
    return weights
