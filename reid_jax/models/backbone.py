"""A backbone: a trunk, a pooling and a head."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from reid_jax import components
from reid_jax.components import Component, Part
from reid_jax.data.augment import resize
from reid_jax.data.images import FILTERS, Size
from reid_jax.errors import UserError, check_choice, check_range
from reid_jax.models import resnet, vit
from reid_jax.models.convolution import standard_operations
from reid_jax.models.heads import HEADS
from reid_jax.models.parts import apply_module, apply_part
from reid_jax.models.poolings import POOLINGS
from reid_jax.models.trunks import RESNETS, TRANSFORMERS, TRUNKS

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNKNOWN_CAMERA = -1


def check_size(size: Size) -> None:
    if len(size) != 2 or not 1 <= min(size) <= max(size) <= 2048:
        raise UserError(f"A backbone's size is {size}; give height,width such as 256,128.")


@dataclass(frozen=True)
class Architecture:
    """All that it takes to turn a crop into a feature, weights apart. Checkpoints store it."""

    trunk: Component = "resnet50"  # From images to a map.
    head: Component = "neck"  # From the pooled vector to the feature that is searched.
    last_stride: int = 2  # Of a ResNet's last stage. 1 doubles the map's sides.
    size: Size = (256, 128)  # The network's input: height and width.
    # Pillow resizes crops to this, and the device resizes them to `size`. Empty chooses the
    # training crops' own size where that is smaller, so that fewer bytes are held and moved.
    stored_size: Size = ()
    resize: str = "bilinear"  # Pillow's filter: or bicubic.
    mean: tuple[float, ...] = IMAGENET_MEAN  # Taken off red, green and blue, which span 0 to 1.
    std: tuple[float, ...] = IMAGENET_STD  # They are then divided by these.
    unit_length: bool = True  # For models meant for cosine distance.
    flip_average: bool = False  # Average the features of a crop and its mirror image.
    pooling: Component = "average"  # Or `gem` or `max`.
    head_width: int = 512  # Of a head's linear layer.
    # A ResNet's may be `no_relu` or `ceil_pool`, and a transformer's `convolutional`.
    stem: str = "standard"
    ibn: bool = False  # A ResNet as IBN-Net-a.
    non_local: bool = False  # A ResNet with fast-reid's five non-local blocks.
    patch_stride: int = 0  # A transformer's. 0 is the patch's size.
    jigsaw: bool = False  # A transformer with TransReID's four jigsaw parts.
    cameras: tuple[str, ...] = ()  # For a part that sees cameras. Empty is the training data's.

    def __post_init__(self) -> None:
        self.parts()
        check_choice("backbone.resize", self.resize, FILTERS)
        check_range(
            "backbone", self, last_stride=(1, 2), patch_stride=(0, 16), head_width=(1, 8192)
        )
        if self.trunk in TRUNKS:
            self._check_trunk_options()
        check_size(self.size)
        check_size(self.stored_size or self.size)
        if len(self.mean) != 3 or len(self.std) != 3:
            raise UserError("backbone.mean and backbone.std each need three numbers.")

    def parts(self) -> tuple[Part, Part, Part]:
        return (
            components.find("backbone.trunk", self.trunk, TRUNKS),
            components.find("backbone.pooling", self.pooling, POOLINGS),
            components.find("backbone.head", self.head, HEADS),
        )

    @property
    def has_own_parts(self) -> bool:
        return any(map(components.imports_in, (self.trunk, self.pooling, self.head)))

    @property
    def sees_cameras(self) -> bool:
        return any(part.takes("camera") or part.takes("cameras") for part in self.parts())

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
    maps: Array | None  # Before the pooling, [batch, rows, columns, channels].


class Backbone(nn.Module):
    architecture: Architecture
    classes: int = 0  # A classifier is needed only in training.
    dropout: float = 0.0
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    # A CPU's quick convolutions have hand-written gradients, which `jax.jvp` cannot pass through.
    standard_operations: bool = False

    @nn.compact
    def __call__(
        self,
        images: Array,
        *,
        train: bool = False,
        camera: Array | None = None,
        person: Array | None = None,
        frames: int = 1,
    ) -> Outputs:
        """Run on floats from 0 to 1, [batch, height, width, 3], at the architecture's size.

        `camera` is each image's place in the architecture's `cameras`. With `classes`, `person`
        is its class. Each run of `frames` images is a clip, which the head gets the mean of.
        """
        a = self.architecture
        trunk, pooling, head = a.parts()
        if camera is None and a.cameras:
            camera = jnp.full(images.shape[0], UNKNOWN_CAMERA)
        offered = {"architecture": a, "train": train, "camera": camera, "cameras": len(a.cameras)}
        # A whole row of each, as ONNX Runtime is slow to repeat runs of three numbers.
        mean, std = (np.tile(each, (images.shape[2], 1)).astype("f4") for each in (a.mean, a.std))
        x = ((images - mean) / std).astype(self.dtype)
        with standard_operations() if self.standard_operations else contextlib.nullcontext():
            x = apply_module(trunk, "trunk", x, drop_path=self.drop_path, **offered)
            maps = x if x.ndim == 4 else None
            pooled = x if maps is None else apply_part(pooling, "pool", maps, **offered)
            pooled = pooled.astype(jnp.float32)
            if frames > 1:
                pooled, maps = jax.tree.map(
                    lambda x: x.reshape(-1, frames, *x.shape[1:]).mean(1), (pooled, maps)
                )
                person, offered["camera"] = jax.tree.map(lambda x: x[::frames], (person, camera))
            labels = {"person": person, "classes": self.classes}
            x = apply_part(head, "head", pooled, width=a.head_width, maps=maps, **labels, **offered)
        feature, logits = x if isinstance(x, tuple) else (x, None)
        if self.classes and logits is None:
            init = nn.initializers.normal(0.001)
            use_bias = a.head not in ("neck", "bn")
            classifier = nn.Dense(self.classes, use_bias, kernel_init=init, name="classifier")
            logits = classifier(nn.Dropout(self.dropout, deterministic=not train)(feature))
        return Outputs(pooled, feature, logits, maps)

    def embed(self, pixels: Array, camera: Array | None = None) -> Array:
        """Turn RGB from 0 to 255, [batch, height, width, 3], into the features to search."""
        images = resize(pixels, self.architecture.size)
        feature = self(images, camera=camera).feature
        if self.architecture.flip_average:
            feature = (feature + self(images[:, :, ::-1], camera=camera).feature) / 2
        if self.architecture.unit_length:
            feature /= jnp.maximum(jnp.linalg.norm(feature, axis=-1, keepdims=True), 1e-12)
        return feature

    @nn.nowrap
    def shapes(self) -> dict[str, Any]:
        """Return the variables as shapes alone, with no computing."""
        return self.traced()[1]

    @nn.nowrap
    def traced(self) -> tuple[Outputs, dict[str, Any]]:
        """Return the shapes of the outputs for one image, and of the variables."""
        return jax.eval_shape(self._drawn, jax.random.key(0))

    @nn.nowrap
    def filled(self, variables: dict[str, Any], key: Array) -> dict[str, Any]:
        """Draw the variables that are still shapes. Only those cost any compiling."""
        flat = traverse_util.flatten_dict(variables)
        wanted = [path for path, value in flat.items() if isinstance(value, jax.ShapeDtypeStruct)]

        def draw(key: Array) -> dict[Any, Array]:
            drawn = traverse_util.flatten_dict(self._drawn(key)[1])
            return {path: drawn[path] for path in wanted}

        return traverse_util.unflatten_dict(flat | jax.jit(draw)(key))

    @nn.nowrap
    def _drawn(self, key: Array) -> Any:
        images = jnp.zeros((1, *self.architecture.size, 3))
        person = jnp.zeros(1, int) if self.classes else None
        with standard_operations():  # They are quicker to trace, and none of them is run.
            return self.init_with_output(key, images, train=bool(self.classes), person=person)
