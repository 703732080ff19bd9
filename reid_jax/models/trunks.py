"""The built-in trunks. Each turns normalised images into a map, or into one vector for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn

from reid_jax.models import alexnet, osnet, resnet, vit

RESNETS = {
    "tiny": resnet.Tiny,
    "resnet18": resnet.ResNet18,
    "resnet34": resnet.ResNet34,
    "resnet50": resnet.ResNet50,
    "resnet101": resnet.ResNet101,
}
TRANSFORMERS = {
    "dinov2_small": vit.DinoSmall,
    "dinov2_base": vit.DinoBase,
    "vit_tiny": vit.Tiny,
    "vit_small": vit.Small,
    "vit_base": vit.Base,
}
OSNET_WIDTHS = {"x1_0": 1.0, "x0_75": 0.75, "x0_5": 0.5, "x0_25": 0.25}


def _resnet(kind: Callable[..., nn.Module], architecture: Any, drop_path: float) -> nn.Module:
    options = ("last_stride", "stem", "ibn", "non_local")
    return kind(drop_path=drop_path, **{name: getattr(architecture, name) for name in options})


def _transformer(kind: Callable[..., nn.Module], architecture: Any, drop_path: float) -> nn.Module:
    a = architecture
    return kind(stride=a.patch_stride, stem=a.stem, jigsaw=a.jigsaw, drop_path=drop_path)


TRUNKS: dict[str, Callable[..., nn.Module]] = {
    **{name: partial(_resnet, kind) for name, kind in RESNETS.items()},
    **{
        "_".join(filter(None, ("osnet", variant, name))): partial(osnet.OSNet, width, variant)
        for variant in osnet.INSTANCE_NORMS
        for name, width in OSNET_WIDTHS.items()
    },
    **{name: partial(_transformer, kind) for name, kind in TRANSFORMERS.items()},
    "alexnet": alexnet.AlexNet,
}
