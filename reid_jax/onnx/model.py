"""A model as an ONNX graph that holds its preprocessing, and describes the pixels that it takes.

ONNX is imported late, so that an accelerator's host can do without it.
"""

import functools
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reid_jax import files
from reid_jax.data.images import Size
from reid_jax.errors import UserError, check_version
from reid_jax.progress import note

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 1
CARD = "reid_jax"  # The key of the description, among the file's metadata.
INT8 = "int8.onnx"  # In a model's folder.


class NotConvertible(UserError):
    """A model uses an operation that has no translation to ONNX."""


@dataclass(frozen=True)
class OnnxModel:
    """Its one input is uint8 RGB [batch, height, width, 3], and its one output the features."""

    graph: bytes
    card: dict[str, Any]
    name: str = "The ONNX model"

    @classmethod
    def of(cls, proto: onnx.ModelProto, name: str = "The ONNX model", **card: Any) -> Self:
        """`card` gives `size` and `resize`, and whatever else the file should say of itself."""
        card = {"format_version": FORMAT_VERSION, **card}
        proto.doc_string = (
            "Takes uint8 RGB [batch, {}, {}, 3], resized with Pillow's {resize} filter, and gives "
            "float32 features for Euclidean distance.".format(*card["size"], **card)
        )
        proto.ClearField("metadata_props")
        proto.metadata_props.add(key=CARD, value=json.dumps(card))
        return cls(proto.SerializeToString(), card, name)

    @classmethod
    def load(cls, path: files.Path) -> Self:
        """Read one of our exports, or any network whose preprocessing `PATH.json` states."""
        import onnx

        from reid_jax.onnx.foreign import with_preprocessing

        data = files.read(path)
        try:
            proto = onnx.load_from_string(data)
            cards = [
                dict(json.loads(each.value)) for each in proto.metadata_props if each.key == CARD
            ]
            whole = proto.ByteSize()
            onnx.load_external_data_for_model(proto, str(path.parent))
            if not (proto.graph.input and proto.graph.output):
                raise ValueError("it holds no network")
        except Exception as error:  # Protocol Buffers and ONNX each have their own.
            raise UserError(f"{path} cannot be read as ONNX ({error}). Copy it again.") from error
        if not cards:
            card = with_preprocessing(proto, path)
            return cls.of(proto, str(path), **card)
        check_version(path, cards[0].get("format_version"), FORMAT_VERSION)
        if not {"size", "resize"} <= cards[0].keys():
            raise UserError(f"{path} has lost its size or its filter. Export it again.")
        if files.absolute(f"{path}.json").exists():
            note(f"{path} holds its own preprocessing, so {path}.json is not used.")
        return cls(
            data if proto.ByteSize() == whole else proto.SerializeToString(), cards[0], str(path)
        )

    @property
    def size(self) -> Size:
        return tuple(self.card["size"])

    def fingerprint(self) -> str:
        return files.digest(self.graph)

    @functools.cached_property
    def session(self) -> Any:
        from reid_jax.onnx import runtime

        try:
            return runtime.session(self.graph)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise self._unusable(error) from error

    @property
    def fixed_batch(self) -> int:
        """The only batch size that it takes, or 0 if it takes any."""
        batch = self.session.get_inputs()[0].shape[0]
        return batch if isinstance(batch, int) else 0

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        session, count = self.session, len(pixels)
        pixels = np.resize(pixels, (self.fixed_batch or count, *pixels.shape[1:]))
        try:
            (features,) = session.run(None, {session.get_inputs()[0].name: pixels})
        except Exception as error:
            raise self._unusable(error) from error
        if len(features) != len(pixels) or not np.isfinite(features).all():
            raise UserError(
                f"{self.name} does not give one finite feature for each image. Check that it is a "
                "re-ID network, and what is stated of its input."
            )
        return features[:count]

    def _unusable(self, error: Exception) -> UserError:
        return UserError(f"ONNX Runtime cannot run {self.name} ({error}). Export it again.")


def int8_beside(features: files.PathLike) -> files.Path:
    """Return where the int8 model that made a feature file is kept."""
    return files.absolute(f"{features}.{INT8}")
