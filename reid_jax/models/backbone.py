"""A backbone: a trunk and a head. To add an architecture, add one line to TRUNKS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from reid_jax.data.augment import resize
from reid_jax.data.images import Size
from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.models import alexnet, resnet, vit
from reid_jax.models.heads import HEADS

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

TRUNKS: dict[str, Callable[["Architecture"], nn.Module]] = {
    "tiny": lambda a: resnet.Tiny(last_stride=a.last_stride, name="trunk"),
    "resnet18": lambda a: resnet.ResNet18(last_stride=a.last_stride, name="trunk"),
    "resnet50": lambda a: resnet.ResNet50(last_stride=a.last_stride, name="trunk"),
    "alexnet": lambda a: alexnet.AlexNet(name="trunk"),
    "dinov2_small": lambda a: vit.DinoSmall(name="trunk"),
    "dinov2_base": lambda a: vit.DinoBase(name="trunk"),
}


@dataclass(frozen=True)
class Architecture:
    """All that it takes to turn a crop into a feature, weights apart. Checkpoints store it."""

    trunk: str = "resnet50"
    head: str = "neck"
    last_stride: int = 2
    size: Size = (256, 128)  # The network's input.
    # Pillow resizes crops to this, and the device resizes them to `size`. Empty chooses the
    # training crops' own size where that is smaller, so that fewer bytes are held and moved.
    stored_size: Size = ()
    resize: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    unit_length: bool = True  # For models meant for cosine distance.
    flip_average: bool = False  # Average the features of a crop and its mirror image.

    def __post_init__(self) -> None:
        check_choice("backbone.trunk", self.trunk, TRUNKS)
        check_choice("backbone.head", self.head, HEADS)
        check_choice("backbone.resize", self.resize, ("bilinear",))
        check_range("backbone", self, last_stride=(1, 2))
        for size in (self.size, self.stored_size or self.size):
            if len(size) != 2 or not 1 <= min(size) <= max(size) <= 2048:
                raise UserError(f"A backbone's size is {size}; give height,width such as 256,128.")
        if len(self.mean) != 3 or len(self.std) != 3:
            raise UserError("backbone.mean and backbone.std each need three numbers.")


class Outputs(NamedTuple):
    pooled: Array  # Before the head; the triplet loss works here.
    feature: Array
    logits: Array | None


class Backbone(nn.Module):
    architecture: Architecture
    classes: int = 0  # A classifier is needed only in training.
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Outputs:
        """Run on floats from 0 to 1, [batch, height, width, 3], at the architecture's size."""
        a = self.architecture
        x = ((images - jnp.array(a.mean)) / jnp.array(a.std)).astype(self.dtype)
        pooled = TRUNKS[a.trunk](a)(x, train=train)
        feature = HEADS[a.head](pooled, train)
        if not self.classes:
            return Outputs(pooled, feature, None)
        init = nn.initializers.normal(0.001)
        classifier = nn.Dense(self.classes, a.head != "neck", kernel_init=init, name="classifier")
        logits = classifier(nn.Dropout(self.dropout, deterministic=not train)(feature))
        return Outputs(pooled, feature, logits)

    def embed(self, pixels: Array) -> Array:
        """Turn uint8 [batch, height, width, 3] into the features that are searched."""
        images = resize(pixels, self.architecture.size)
        feature = self(images, train=False).feature
        if self.architecture.flip_average:
            feature = (feature + self(images[:, :, ::-1], train=False).feature) / 2
        if self.architecture.unit_length:
            feature /= jnp.maximum(jnp.linalg.norm(feature, axis=-1, keepdims=True), 1e-12)
        return feature
