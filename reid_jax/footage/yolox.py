"""YOLOX (Ge et al., arXiv:2107.08430), as its makers export it to ONNX, finding people."""

import functools

import numpy as np
import onnx
from PIL import Image

from reid_jax.errors import UserError
from reid_jax.footage import boxes
from reid_jax.onnx import runtime

BILINEAR = Image.Resampling.BILINEAR
STRIDES = (8, 16, 32)
USUAL_SIDE = 640
PADDING = 114  # The grey that it was trained with.
PERSON = 0  # Among COCO's classes.
LEAST_SCORE, MOST_IOU, MOST_BOXES = 0.1, 0.5, 300
SHORTER_SIDE = 0.75  # Of its input, as a share of the side that it was exported for.
SIZES, LONGEST_SIDE = (64, 2160), 4096


class Yolox:
    """It takes blue, green and red from 0 to 255, as all but YOLOX's first release do."""

    def __init__(self, graph: bytes, name: str, size: int | None = None) -> None:
        """`size` is the shorter side to which it scales a picture."""
        if size is not None and not SIZES[0] <= size <= SIZES[1]:
            raise UserError(f"--detector-size is {size}; give one from {SIZES[0]} to {SIZES[1]}.")
        try:
            model = onnx.load_from_string(graph)
            rows, columns = model.graph.input[0].type.tensor_type.shape.dim[2:]
            self._exported = rows.dim_value or USUAL_SIDE, columns.dim_value or USUAL_SIDE
            self._any_size = self._open_for_any_size(model)
            if not self._any_size:
                self._session = runtime.session(graph)
                self._run(np.zeros((*self._exported, 3), np.uint8))
        except Exception as error:  # Protobuf and ONNX Runtime each have their own kinds.
            raise UserError(
                f"{name} is not a YOLOX detector ({str(error)[:200]}). Give one that YOLOX's "
                "export_onnx.py wrote, or another detector as a function: MODULE:NAME."
            ) from error
        if size and not self._any_size:
            raise UserError(f"{name} takes only one size. Leave --detector-size out.")
        self._size = size or SHORTER_SIDE * min(self._exported)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return [people, 5] for uint8 RGB: each box, and its score."""
        size = image.shape[1], image.shape[0]
        width, height = self._scaled(*size)
        padded = (-(-side // STRIDES[-1]) * STRIDES[-1] for side in (height, width))
        canvas = np.full((*(padded if self._any_size else self._exported), 3), PADDING, np.uint8)
        picture = Image.fromarray(image)
        canvas[:height, :width] = picture.resize((width, height), BILINEAR, reducing_gap=1.5)
        output, cells = self._run(canvas)
        scores = output[:, 4] * output[:, 5 + PERSON]
        output, cells, scores = (each[scores > LEAST_SCORE] for each in (output, cells, scores))
        sides = np.exp(output[:, 2:4]) * cells[:, 2:]
        found = np.hstack([(output[:, :2] + cells[:, :2]) * cells[:, 2:] - sides / 2, sides])
        found *= np.tile([size[0] / width, size[1] / height], 2)
        kept = boxes.suppressed(found, scores, MOST_IOU)[:MOST_BOXES]
        return np.column_stack([found, scores])[kept]

    def _run(self, canvas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bgr = np.ascontiguousarray(canvas.transpose(2, 0, 1)[None, ::-1], np.float32)
        output = self._session.run(None, {self._session.get_inputs()[0].name: bgr})[0]
        cells = _cells(*canvas.shape[:2])
        if output.ndim != 3 or output.shape[1] != len(cells) or output.shape[2] < 6:
            raise ValueError(f"it gives an array of shape {list(output.shape)}")
        return output[0], cells

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self._size / min(width, height), LONGEST_SIDE / max(width, height))
        if not self._any_size:
            scale = min(self._exported[0] / height, self._exported[1] / width)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def _open_for_any_size(self, model: onnx.ModelProto) -> bool:
        """The network is all convolutions, so it need not spend its time on padding."""
        for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            side.dim_param = ""
        del model.graph.value_info[:]
        model.graph.output[0].type.tensor_type.ClearField("shape")
        try:
            self._session = runtime.session(model.SerializeToString())
            self._run(np.zeros((64, 96, 3), np.uint8))
        except Exception:  # Some exporters write the size into the graph.
            return False
        return True


@functools.lru_cache(16)
def _cells(height: int, width: int) -> np.ndarray:
    """Return the column, row and stride of each cell that predicts a box."""
    return np.array(
        [
            (column, row, stride)
            for stride in STRIDES
            for row in range(height // stride)
            for column in range(width // stride)
        ],
        np.float32,
    )
