"""What can be shown of the accelerator's path without one."""

import json
import math
import os
import subprocess
import sys

import pytest
from conftest import ROOT

BACKBONES = ("bot", "strong", "vit", "dinov2", "osnet", "alexnet")


@pytest.fixture(scope="module")
def found(people):
    command = [sys.executable, ROOT / "tests/accelerator_branch.py", people]
    # Machine code is not what is checked, and optimising it takes most of the time.
    quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "XLA_FLAGS": quick}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("model", [*BACKBONES, "adaptation", "gru", "residual gru", "siamese"])
def test_a_step_runs_on_eight_devices_and_lowers_for_cuda_and_tpu(found, model):
    assert found["devices"] == 8
    assert math.isfinite(found[model]["loss"]) and found[model]["moved"]
    assert found[model]["bfloat16"] == [model in (*BACKBONES, "adaptation")] * 2
    assert model not in BACKBONES or found[model]["finite"]


def test_replicas_of_resnet50_share_little_but_their_gradients(found):
    assert 1 <= found["collectives"] <= 10
