"""A backbone: a trunk, a pooling and a head. To add an architecture, add one line to TRUNKS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from reid_jax.data.augment import resize
from reid_jax.data.images import FILTERS, Size
from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.models import alexnet, osnet, resnet, vit
from reid_jax.models.convolution import standard_operations
from reid_jax.models.heads import HEADS
from reid_jax.models.poolings import POOLINGS

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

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


def _resnet(kind: Callable[..., nn.Module], a: "Architecture") -> nn.Module:
    options = {"last_stride": a.last_stride, "stem": a.stem, "ibn": a.ibn, "non_local": a.non_local}
    return kind(**options, name="trunk")


def _transformer(kind: Callable[..., nn.Module], a: "Architecture") -> nn.Module:
    return kind(stride=a.patch_stride, stem=a.stem, jigsaw=a.jigsaw, name="trunk")


def _osnet(width: float, variant: str, a: "Architecture") -> nn.Module:
    return osnet.OSNet(width, variant, name="trunk")


TRUNKS: dict[str, Callable[["Architecture"], nn.Module]] = {
    **{name: partial(_resnet, kind) for name, kind in RESNETS.items()},
    **{
        "_".join(filter(None, ("osnet", variant, name))): partial(_osnet, width, variant)
        for variant in osnet.INSTANCE_NORMS
        for name, width in OSNET_WIDTHS.items()
    },
    **{name: partial(_transformer, kind) for name, kind in TRANSFORMERS.items()},
    "alexnet": lambda a: alexnet.AlexNet(name="trunk"),
}


def check_size(size: Size) -> None:
    if len(size) != 2 or not 1 <= min(size) <= max(size) <= 2048:
        raise UserError(f"A backbone's size is {size}; give height,width such as 256,128.")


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
    resize: str = "bilinear"  # Pillow's filter: or bicubic.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    unit_length: bool = True  # For models meant for cosine distance.
    flip_average: bool = False  # Average the features of a crop and its mirror image.
    pooling: str = "average"
    head_width: int = 512  # Of a head's linear layer.
    stem: str = "standard"
    ibn: bool = False  # A ResNet as IBN-Net-a.
    non_local: bool = False  # A ResNet with fast-reid's five non-local blocks.
    patch_stride: int = 0  # A transformer's. 0 is the patch's size.
    jigsaw: bool = False  # A transformer with TransReID's four jigsaw parts.

    def __post_init__(self) -> None:
        check_choice("backbone.trunk", self.trunk, TRUNKS)
        check_choice("backbone.head", self.head, HEADS)
        check_choice("backbone.resize", self.resize, FILTERS)
        check_choice("backbone.pooling", self.pooling, POOLINGS)
        check_range(
            "backbone", self, last_stride=(1, 2), patch_stride=(0, 16), head_width=(1, 8192)
        )
        self._check_trunk_options()
        check_size(self.size)
        check_size(self.stored_size or self.size)
        if len(self.mean) != 3 or len(self.std) != 3:
            raise UserError("backbone.mean and backbone.std each need three numbers.")

    def _check_trunk_options(self) -> None:
        is_resnet, is_vit = self.trunk in RESNETS, self.trunk in TRANSFORMERS
        stems = resnet.STEMS if is_resnet else vit.STEMS if is_vit else ("standard",)
        check_choice(f"backbone.stem of {self.trunk}", self.stem, stems)
        idle = {
            "ibn": self.ibn and not is_resnet,
            "non_local": self.non_local and not is_resnet,
            "patch_stride": self.patch_stride and (not is_vit or self.stem != "standard"),
            "jigsaw": self.jigsaw and not is_vit,
            "pooling": self.pooling != "average" and (is_vit or self.trunk == "alexnet"),
        }
        if name := next(filter(idle.get, idle), None):
            raise UserError(f"backbone.{name} does not apply to {self.trunk}. Leave it out.")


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
        # A whole row of each, as ONNX Runtime is slow to repeat runs of three numbers.
        mean, std = (np.tile(each, (images.shape[2], 1)).astype("f4") for each in (a.mean, a.std))
        x = ((images - mean) / std).astype(self.dtype)
        pooled = TRUNKS[a.trunk](a)(x, train=train)
        if pooled.ndim == 4:
            pooled = POOLINGS[a.pooling](name="pool")(pooled)
        feature = HEADS[a.head](pooled, a.head_width, train)
        if not self.classes:
            return Outputs(pooled, feature, None)
        init = nn.initializers.normal(0.001)
        use_bias = a.head not in ("neck", "bn")
        classifier = nn.Dense(self.classes, use_bias, kernel_init=init, name="classifier")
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

    @nn.nowrap
    def shapes(self) -> dict[str, Any]:
        """Return the variables as shapes alone, with no computing."""
        return jax.eval_shape(self._drawn, jax.random.key(0))

    @nn.nowrap
    def filled(self, variables: dict[str, Any], key: Array) -> dict[str, Any]:
        """Draw the variables that are still shapes. Only those cost any compiling."""
        flat = traverse_util.flatten_dict(variables)
        wanted = [path for path, value in flat.items() if isinstance(value, jax.ShapeDtypeStruct)]

        def draw(key: Array) -> dict[Any, Array]:
            drawn = traverse_util.flatten_dict(self._drawn(key))
            return {path: drawn[path] for path in wanted}

        return traverse_util.unflatten_dict(flat | jax.jit(draw)(key))

    @nn.nowrap
    def _drawn(self, key: Array) -> Any:
        with standard_operations():  # They are quicker to trace, and none of them is run.
            return self.init(key, jnp.zeros((1, *self.architecture.size, 3)), train=False)
