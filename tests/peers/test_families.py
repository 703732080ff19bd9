"""Each family of checkpoints against its own tool's forward pass, on a file that it saved."""

import json

import families
import numpy as np
import pytest
import torch
from pytorch import seeded

from reid_jax import Run


@pytest.mark.skipif(not (families.TOOLS / "fast-reid").exists(), reason="see families.py")
@pytest.mark.parametrize("name", families.FAMILIES)
def test_features_equal_the_tools_own_in_both_engines(name, tmp_path):
    with torch.no_grad():
        saved, expected = families.FAMILIES[name]()
    torch.save(saved, tmp_path / "model.pth")
    (tmp_path / "model.pth.json").write_text(json.dumps(seeded.STATED.get(name, {})))
    run = Run.load(tmp_path / "model.pth")
    for embedder in (run.embedder, run.embedder.in_jax()):
        features = embedder.embed(seeded.CROPS)
        np.testing.assert_allclose(features, expected, atol=1e-4 * float(expected.abs().max()))
