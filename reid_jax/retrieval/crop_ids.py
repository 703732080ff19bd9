"""A crop's id. It follows from the crop alone, so it outlasts any change to the gallery."""

import collections
import hashlib

import numpy as np

from reid_jax.features import Crops

# An id starts with what it is made from. A letter also keeps spreadsheets from reading a number.
OF_PICTURE, OF_VECTOR = "p", "v"


def crop_ids(crops: Crops) -> np.ndarray:
    """Hash each crop's camera, its file's name, and its picture's checksum or else its vector.

    Folders play no part, so a source gives the same ids wherever it lies.
    """
    paths, checksums = (
        [""] * len(crops) if column is None else column.tolist()
        for column in (crops.path, crops.checksum)
    )
    ids, seen = [], collections.Counter[str]()
    for camera, path, checksum, vector in zip(
        crops.camera.tolist(), paths, checksums, crops.features
    ):
        id = crop_id(camera, path.rpartition("/")[2], checksum, vector)
        seen[id] += 1
        ids.append(id if seen[id] == 1 else f"{id}-{seen[id]}")
    return np.array(ids)


def crop_id(camera: str, name: str, checksum: str, vector: np.ndarray) -> str:
    names = f"{camera}\0{name}\0{checksum}".encode(errors="surrogatepass")
    digest = hashlib.sha256(names if checksum else names + vector.tobytes()).hexdigest()
    return (OF_PICTURE if checksum else OF_VECTOR) + digest[:15]
