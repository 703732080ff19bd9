"""Weights and pictures that follow from their names, so that they need not be stored."""

import functools
import gzip
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

PICTURES = np.random.default_rng(0).integers(256, size=(2, 64, 32, 3), dtype=np.uint8)
CROPS = np.random.default_rng(1).integers(256, size=(2, 90, 37, 3), dtype=np.uint8)  # To resize.

FAMILIES = Path(__file__).with_name("families.json.gz")  # From tests/peers/families.py.
# What these two files do not record, and their users would state.
STATED = {"layumi_stride_1": {"last_stride": 1}, "transreid": {"camera": 2}}


@functools.cache
def families():
    return json.loads(gzip.decompress(FAMILIES.read_bytes()))


def checkpoint(name, folder, **more):
    """Write a family's weights under the keys that its tool saves, and return the file."""
    weights = {key: weight(key, shape) for key, shape in families()[name]["shapes"].items()}
    safetensors.numpy.save_file(weights | more, path := folder / f"{name}.safetensors")
    return path


def sample(features):
    return features[:, :: features.shape[1] // 48]


def weight(key, shape):
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    if len(shape) > 1:
        return rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
    if key.endswith(".p"):  # GeM's power.
        return np.full(shape, 2.6, np.float32)
    if ".W.1." in key and key.endswith("weight"):  # Non-local blocks are cubic, and would overflow.
        return rng.uniform(1e-3, 2e-3, shape).astype(np.float32)
    low, high = (0.5, 1.5) if key.endswith(("weight", "var")) else (-0.3, 0.3)
    return rng.uniform(low, high, shape).astype(np.float32)
