"""Reads the arrays in a PyTorch checkpoint, without PyTorch and without running its code."""

import collections
import io
import pickle
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from reid_jax.errors import UserError

STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


@dataclass
class _Tensor:
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Takes the place of every other class or function that a pickle names, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...
    def __setitem__(self, key: object, value: object) -> None: ...
    def extend(self, items: object) -> None: ...


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in STORAGE_DTYPES:
            return STORAGE_DTYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _Tensor(*args[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return _Inert

    def persistent_load(self, pid: Any) -> str:
        _, dtype, key, *_ = pid
        if not isinstance(dtype, str):
            raise ValueError("its tensors are not float16, float32 or float64")
        self.dtypes[key] = np.dtype(dtype)
        return key


def read_state_dict(data: bytes, name: object) -> dict[str, np.ndarray]:
    """Return the tensors of a state dict, saved alone or under `state_dict` or `model`."""
    try:
        content, storages = (_read_zip if data[:2] == b"PK" else _read_legacy)(io.BytesIO(data))
        state = content.get("state_dict", content.get("model", content))
        return {
            key: _array(tensor, storages[tensor.storage])
            for key, tensor in state.items()
            if isinstance(tensor, _Tensor)
        }
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(
            f"{name} is not a PyTorch state dict ({error}). "
            "Save one with torch.save(model.state_dict(), PATH)."
        ) from error


def _read_zip(file: io.BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].split("/")[0]
        reader = _Unpickler(archive.open(f"{folder}/data.pkl"))
        content = reader.load()
        return content, {
            key: np.frombuffer(archive.read(f"{folder}/data/{key}"), dtype)
            for key, dtype in reader.dtypes.items()
        }


def _read_legacy(file: io.BytesIO) -> tuple[Any, dict[str, np.ndarray]]:
    """Read the format before PyTorch 1.6: five pickles, then each storage after its length."""
    for _ in ("magic number", "version", "system"):
        _Unpickler(file).load()
    reader = _Unpickler(file)
    content = reader.load()
    storages = {}
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * reader.dtypes[key].itemsize
        storages[key] = np.frombuffer(file.read(size), reader.dtypes[key])
    return content, storages


def _array(tensor: _Tensor, storage: np.ndarray) -> np.ndarray:
    # Unlike as_strided, this constructor checks that the view stays inside the storage.
    item = storage.itemsize
    strides = [stride * item for stride in tensor.strides]
    return np.ndarray(tensor.shape, storage.dtype, storage, tensor.offset * item, strides)
