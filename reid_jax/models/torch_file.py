"""Reads the arrays in a PyTorch checkpoint, without PyTorch and without running its code."""

import collections
import io
import pickle
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
from ml_dtypes import bfloat16

from reid_jax.errors import UserError, left_out_note, listed
from reid_jax.progress import note_once

StateDict = dict[str, np.ndarray]
Storages = dict[Any, np.ndarray]

DTYPES = (  # In NumPy, PyTorch and safetensors.
    ("<f8", "DoubleStorage", "F64"),
    ("<f4", "FloatStorage", "F32"),
    ("<f2", "HalfStorage", "F16"),
    (bfloat16, "BFloat16Storage", "BF16"),
    ("<i8", "LongStorage", "I64"),
    ("<i4", "IntStorage", "I32"),
    ("<i2", "ShortStorage", "I16"),
    ("i1", "CharStorage", "I8"),
    ("u1", "ByteStorage", "U8"),
    ("?", "BoolStorage", "BOOL"),
)
DTYPE_NAMED = {name: np.dtype(dtype) for dtype, *names in DTYPES for name in names}
# Where training scripts keep the model, beside an average of it, a loss's centres and the like.
USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net_dict", "net")


@dataclass
class _Tensor:
    storage: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self, storages: Storages) -> np.ndarray:
        # Unlike as_strided, this constructor checks that the view stays inside the storage.
        storage = storages[self.storage]
        offset, *strides = (n * storage.itemsize for n in (self.offset, *self.strides))
        return np.ndarray(self.shape, storage.dtype, storage.view("u1").data, offset, strides)


class _Parameter(_Tensor):
    """Before PyTorch 0.4, a parameter was pickled with its tensor as its argument or its state."""

    def __init__(self, tensor: _Tensor | None = None, *rest: object) -> None:
        vars(self).update(vars(tensor) if tensor else {})

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(vars(state[0]))


class _Inert:
    """Takes the place of every other class or function that a pickle names, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...
    def __setitem__(self, key: object, value: object) -> None: ...
    def extend(self, items: object) -> None: ...


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, tensors: dict[int, _Tensor] | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self.tensors = tensors or {}  # The tar format keeps them apart from its pickle.
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module in ("torch", "torch.cuda") and name in DTYPE_NAMED:
            return DTYPE_NAMED[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _Tensor(*args[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return _Parameter if (module, name) == ("torch.nn.parameter", "Parameter") else _Inert

    def persistent_load(self, pid: Any) -> Any:
        if not isinstance(pid, tuple):
            return self.tensors[int(pid)]
        if pid[0] != "storage":  # A module's class.
            return _Inert
        _, dtype, key, *_ = pid
        if not isinstance(dtype, np.dtype):
            raise ValueError("it has tensors of an unknown type, such as quantised ones")
        self.dtypes[key] = dtype
        return key


def read_safetensors(data: bytes, name: object) -> StateDict:
    try:  # `safetensors.numpy` does not know bfloat16.
        return {
            key: np.frombuffer(each["data"], DTYPE_NAMED[each["dtype"]]).reshape(each["shape"])
            for key, each in safetensors.deserialize(data)
        }
    except KeyError as error:
        raise UserError(f"{name} has tensors of type {error}. Save them as float32.") from error
    except safetensors.SafetensorError as error:
        raise UserError(f"{name} cannot be read ({error}). Copy it again.") from error


def read_state_dict(data: bytes, name: object) -> StateDict:
    """Return the tensors of a state dict, saved alone or anywhere in a training checkpoint."""
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    read = _read_zip if data[:2] == b"PK" else _read_tar if data[257:262] == b"ustar" else _read_run
    try:
        content, storages = read(io.BytesIO(data))
        found = {
            place: {key: tensor.array(storages) for key, tensor in tensors.items()}
            for place, tensors in _state_dicts(content, "")
        }
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(
            f"{name} is not a PyTorch state dict, or is cut off ({error}). Copy it again."
        ) from error
    usual = [place for key in USUAL_KEYS for place in found if place.split(".")[-1] == key]
    usual.sort(key=lambda place: place.count("."))
    # At the top of a checkpoint, a tensor with a plain name is a score or a random state.
    others = [place for place in found if place or any("." in key for key in found[place])]
    choices = usual[:1] or others or list(found)
    if len(choices) != 1:
        held = (
            f"several sets of weights ({listed(place or 'the top' for place in choices)})"
            if choices
            else "no state dict"
        )
        raise UserError(f"{name} holds {held}. Save one with torch.save(model.state_dict(), PATH).")
    state = found.pop(choices[0])
    if rest := [each for place in found for each in ([place] if place else found[place])]:
        note_once(left_out_note(f"part(s) of {name} beside `{choices[0]}`", rest))
    return state


def _state_dicts(content: Any, place: str) -> Iterator[tuple[str, dict[str, _Tensor]]]:
    """Yield each dictionary of named tensors. An optimiser's are numbered, and so passed over."""
    items = content.items() if isinstance(content, dict) else ()
    named = {key: value for key, value in items if isinstance(key, str)}
    if tensors := {key: value for key, value in named.items() if isinstance(value, _Tensor)}:
        yield place, tensors
    for key, value in named.items():
        yield from _state_dicts(value, f"{place}.{key}" if place else key)


def _read_zip(file: io.BytesIO) -> tuple[Any, Storages]:
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].split("/")[0]
        reader = _Unpickler(archive.open(f"{folder}/data.pkl"))
        content = reader.load()
        return content, {
            key: np.frombuffer(archive.read(f"{folder}/data/{key}"), dtype)
            for key, dtype in reader.dtypes.items()
        }


def _read_run(file: io.BytesIO) -> tuple[Any, Storages]:
    """Read the format before PyTorch 1.6: a run of five pickles, and then the storages."""
    for _ in ("magic number", "version", "system"):
        _Unpickler(file).load()
    reader = _Unpickler(file)
    content = reader.load()
    return content, {key: _storage(file, reader.dtypes[key]) for key in _Unpickler(file).load()}


def _read_tar(file: io.BytesIO) -> tuple[Any, Storages]:
    """Read PyTorch's first format, which torchvision's older ImageNet weights have."""
    with tarfile.open(fileobj=file) as archive:
        parts = {m.name: io.BytesIO(f.read()) for m in archive if (f := archive.extractfile(m))}
    storages, part = {}, parts["storages"]
    for _ in range(_Unpickler(part).load()):
        key, _, dtype = _Unpickler(part).load()
        storages[key] = _storage(part, dtype)
    for key, whole, offset, size in _Unpickler(part).load():
        storages[key] = storages[whole][offset : offset + size]
    tensors, part = {}, parts["tensors"]
    for _ in range(_Unpickler(part).load()):
        key, storage, _ = _Unpickler(part).load()
        (axes,) = struct.unpack("<i4x", part.read(8))
        numbers = struct.unpack(f"<{2 * axes + 1}q", part.read(16 * axes + 8))
        tensors[key] = _Tensor(storage, numbers[-1], numbers[:axes], numbers[axes:-1])
    return _Unpickler(parts["pickle"], tensors).load(), storages


def _storage(file: io.BytesIO, dtype: np.dtype) -> np.ndarray:
    count = int.from_bytes(file.read(8), "little")
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
