"""What can be shown of the accelerator's path without one."""

import json
import math
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from conftest import ROOT, cli, refusal, results_of

from reid_jax import Run, UserError, devices
from reid_jax.data.dataset import Dataset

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


def test_several_devices_decode_the_next_images_while_they_embed(run, monkeypatch):
    embedder, decoded = Run.load(run).exact.in_jax(), []
    monkeypatch.setattr(jax, "device_count", lambda: 2)

    def read(rows):
        decoded.append(rows[0])
        return np.broadcast_to((rows % 251)[:, None, None, None], (len(rows), *embedder.size, 3))

    def compiled(variables, pixels, camera, batches):
        wanted, deadline = next(ahead), time.monotonic() + 10
        while len(decoded) < wanted:
            assert time.monotonic() < deadline, "the next images wait for this call"
            time.sleep(0.001)
        return pixels[:, :, 0, 0, :1]

    ahead, embedder.engine.compiled = iter([2, 3, 3]), compiled
    np.testing.assert_array_equal(embedder.embed_rows(read, 600)[:, 0], np.arange(600) % 251)
    assert decoded == [0, 256, 512]


def test_a_gru_trains_again_in_true_float32_on_an_accelerator(feature_file, tmp_path, monkeypatch):
    def steps_trained(precision):
        flags = [f"--config.data.features={feature_file}", f"--config.train.precision={precision}"]
        flags += ["--config.fusion.residual=false", "--config.fusion.width=8"]
        flags += ["--config.fusion.steps=2", "--config.eval.methods=gru", "--workdir", tmp_path]
        cli("run", "fsp:features", *flags)
        return results_of(tmp_path)["meta"]["steps_trained"]

    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert list(map(steps_trained, ("auto", "bfloat16", "float32"))) == [2, 0, 2]


def test_images_are_checked_before_training_and_not_when_it_resumes(people, tmp_path, monkeypatch):
    def stopped(task, stage, *options):
        stage.checkpoints.mkdir(parents=True, exist_ok=True)
        raise UserError("Stopped.")

    checks, flags = [], [f"--config.data.root={people}", "--workdir", tmp_path]
    monkeypatch.setattr("reid_jax.experiments.pipeline.fit", stopped)
    monkeypatch.setattr(Dataset, "faults", lambda data: checks.append(len(data)) or [])
    for _ in range(2):
        assert "Stopped." in refusal("run", "cmc:demo", *flags)
        assert len(checks) == 1
