"""Weights and pictures that follow from their names, so that they need not be stored."""

import zlib

import numpy as np

PICTURES = np.random.default_rng(0).integers(256, size=(2, 64, 32, 3), dtype=np.uint8)


def weight(key, shape):
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    if len(shape) > 1:
        return rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
    low, high = (0.5, 1.5) if key.endswith(("weight", "var")) else (-0.3, 0.3)
    return rng.uniform(low, high, shape).astype(np.float32)
