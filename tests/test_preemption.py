import signal
import subprocess
import time

import pytest
from conftest import QUICK, ROOT, command, results_of

FLAGS = [
    *QUICK,
    "--config.fusion.steps=200",
    "--config.fusion.residual=false",  # The residual GRU may keep its start, which proves nothing.
    "--config.eval.methods=gru",
    "--config.train.save_seconds=0",
]
# What shows in the workdir at each moment when the run is killed.
MOMENTS = {
    "saving": "stages/backbone-*/checkpoints/*tmp*",
    "training the backbone": "stages/backbone-*/checkpoints/[2-5]0",
    "embedding": "stages/backbone-*/done.json",
    "training the fusion": "stages/fusion-*/checkpoints/[0-9]0",
}


def start(workdir, flags=FLAGS, wrapper=()):
    job = command(f"--config={ROOT}/configs/fsp.py", *flags, f"--workdir={workdir}")
    return subprocess.Popen(
        [*wrapper, *job], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def finish(process, status=0):
    log = process.communicate(timeout=400)[1]
    assert process.returncode == status, log
    return log


def kill_at(process, workdir, pattern, how):
    while not any(workdir.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(how)
    process.communicate(timeout=120)
    assert process.returncode in (-how, 128 + how)


def weights(workdir):
    return {path.parent.name: path.read_bytes() for path in workdir.glob("stages/*/*.safetensors")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    finish(start(workdir))
    assert len(weights(workdir)) == 2
    return weights(workdir)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_run_killed_in_every_stage_ends_bit_identical(unbroken, tmp_path, how):
    for pattern in MOMENTS.values():
        kill_at(start(tmp_path), tmp_path, pattern, how)
    assert "Resuming fusion" in finish(start(tmp_path))
    assert 0 < results_of(tmp_path)["meta"]["steps_trained"] < 200
    assert weights(tmp_path) == unbroken


def test_sigterm_saves_even_when_no_save_is_due(unbroken, tmp_path):
    flags = [*FLAGS, "--config.train.save_seconds=1e6", "--config.train.log_every=7"]
    kill_at(start(tmp_path, flags), tmp_path, "tensorboard/*/backbone-*/*", signal.SIGTERM)
    assert "Resuming backbone from step 7" in finish(start(tmp_path))
    assert weights(tmp_path) == unbroken


def test_a_run_that_cannot_write_says_so_and_resumes(unbroken, tmp_path):
    small_disk = ["sh", "-c", 'ulimit -f 200 && exec "$@"', "sh"]
    log = finish(start(tmp_path, wrapper=small_disk), status=1)
    assert "Error: Cannot write a checkpoint" in log and "Traceback" not in log
    finish(start(tmp_path))
    assert weights(tmp_path) == unbroken
