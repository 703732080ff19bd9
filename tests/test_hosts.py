"""A job's processes, started with no launcher: they agree, share a bucket, and fail as one."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from cloud_storage import CloudStorage
from conftest import QUICK, ROOT, cli, python, scalars

from reid_jax import FeatureSet, UserError, devices, files
from reid_jax.workdir.stages import Stage


@pytest.fixture
def bucket(tmp_path):
    with CloudStorage() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        server.env = os.environ | server.environment(tmp_path)
        yield server
        server.shutdown()
    assert [request for request in server.requests if "/storage/v1/b/" not in request] == []


@pytest.fixture
def start():
    """Give a function that starts Python, and leave nothing running."""
    started = []

    def start(*args, env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, *args], env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def start_two(start):
    def start_two(*args, env=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            coordinator = f"127.0.0.1:{free.getsockname()[1]}"
        job = {"REID_JAX_COORDINATOR": coordinator, "REID_JAX_PROCESSES": "2"}
        return [
            start(*args, env=(env or os.environ) | job | {"REID_JAX_PROCESS_ID": process})
            for process in "01"
        ]

    return start_two


def finish(process, status=0):
    output, log = process.communicate(timeout=300)
    assert process.returncode == status, log
    return output, log


def await_line(process, line):
    assert f"{line}\n" in iter(process.stdout.readline, ""), process.stderr.read()


def logs_within_ten_seconds(processes):
    deadline = time.monotonic() + 10
    logs = [each.communicate(timeout=deadline - time.monotonic())[1] for each in processes]
    assert all(each.returncode for each in processes)
    return logs


FAILING = """
import os, sys, time
import jax
from reid_jax import UserError, devices, hosts

with hosts.failing_together():
    devices.wait_for_hosts()
    print("ready", flush=True)
    exec(sys.argv[1 + jax.process_index()])
"""
COLLECTIVE, BUSY, KILL = "devices.wait_for_hosts()", "time.sleep(60)", "os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("leader", "other", "message"),
    [
        (COLLECTIVE, "raise UserError('a.jpg is bad.')", "Error: Process 1 failed. a.jpg is bad."),
        ("time.sleep(1); 1 / 0", "'has nothing left to do'", "ZeroDivisionError"),
    ],
)
def test_both_end_with_the_message_of_the_one_that_fails(start_two, leader, other, message):
    processes = start_two("-c", FAILING, leader, other)
    await_line(processes[0], "ready")
    for log in logs_within_ten_seconds(processes):
        assert log.count(message) == log.count("Error: Process") == 1
        assert ("Traceback" in log) == (message == "ZeroDivisionError")


@pytest.mark.parametrize(
    ("leader", "other", "message"),
    [(BUSY, KILL, "stopped sending heartbeats"), (KILL, BUSY, "another task died")],
)
def test_a_killed_process_ends_a_busy_one(start_two, leader, other, message):
    processes = start_two("-c", FAILING, leader, other)
    await_line(processes[0], "ready")
    assert message in "".join(logs_within_ten_seconds(processes))


SHORT_LEASE = """
from reid_jax import buckets
buckets.RENEW_SECONDS, buckets.LEASE_SECONDS = 0.2, 2
"""
# Trains a small task in each named stage, and prints its steps and weights.
TRAINING = """
import sys
import jax.numpy as jnp, numpy as np
from reid_jax import files, hosts
from reid_jax.data.feeds import Source
from reid_jax.data.samplers import RandomImages
from reid_jax.training.fit import Loop, fit
from reid_jax.training.optimiser import Optimisation
from reid_jax.workdir.stages import Stage, claimed

class Line:
    name, seed, settings = "line", 0, Optimisation(steps=70, learning_rate=0.01)
    source = Source.of_array(np.random.default_rng(0).normal(size=(30, 4)).astype("f4"))
    sample = RandomImages(np.arange(30, dtype="i4"), 8, 1, 0)

    def initial_variables(self, key):
        return {"params": {"kernel": jnp.ones(4)}}

    def loss(self, variables, batch, key, step):
        error = batch["items"] @ variables["params"]["kernel"] - batch["person"]
        return jnp.mean(error**2), ({}, {})

with hosts.failing_together(), claimed(workdir := files.absolute("gs://bucket/run")):
    for name, save_seconds in zip(sys.argv[1:], (0, 1e6)):
        stage = Stage(workdir, name, {})
        begun = stage.has_begun()
        variables, steps = fit(Line(), stage, Loop(save_seconds=save_seconds))
        stage.finish()
        print("result", begun, steps, variables["params"]["kernel"].tobytes().hex())
"""


def test_two_processes_preempted_and_killed_in_a_bucket_resume_exactly(bucket, start_two):
    def saving(step):
        processes = start_two("-c", SHORT_LEASE + TRAINING, "broken", env=bucket.env)
        while not bucket.names(f"run/stages/.*/checkpoints/{step}/.*"):
            assert processes[0].poll() is None, processes[0].stderr.read()
            time.sleep(0.002)
        return processes

    processes = saving(10)
    processes[1].terminate()
    assert all("Stopping line" in finish(each, status=143)[1] for each in processes)
    assert "run/.lock" not in bucket.objects

    processes = saving(50)
    processes[0].kill()
    logs_within_ten_seconds(processes)
    assert "run/.lock" in bucket.objects

    for process in start_two("-c", SHORT_LEASE + TRAINING, "broken", "whole", env=bucket.env):
        lines = finish(process)[0].splitlines()
        resumed, whole = (line.split()[1:] for line in lines if line.startswith("result"))
        assert resumed[0] == "True" and 0 < int(resumed[1]) <= 30 and whole[:2] == ["False", "70"]
        assert resumed[2] == whole[2]
    assert not bucket.names(r".*(\.lock|/checkpoints/.*)")
    (events,) = bucket.names("run/tensorboard/whole-.*")
    curve = [step for tag, step, _ in scalars(bucket.objects[events].data) if tag == "loss"]
    assert curve == list(range(10, 71, 10))


def test_a_save_that_fails_in_the_background_ends_both_processes(bucket, start_two):
    bucket.forbidden = ".*/checkpoints/20.*/_METADATA"
    processes = start_two("-c", TRAINING, "broken", env=bucket.env)
    while not any("checkpoints/20" in request for request in bucket.requests):
        assert processes[0].poll() is None, processes[0].stderr.read()
        time.sleep(0.05)
    for log in logs_within_ten_seconds(processes):
        assert "Process 0 failed. Cannot write a checkpoint in gs://bucket/run" in log
    assert bucket.names(".*/checkpoints/10/commit_success.txt")


HOLDING = """
from reid_jax import files
from reid_jax.commands import exit_on_user_error
with exit_on_user_error(), files.locked(files.absolute("gs://%s/run"), "Busy."):
    print("held", flush=True)
    input()
"""


def test_a_buckets_lock_has_one_holder(bucket, start):
    first = start("-c", SHORT_LEASE + HOLDING % "bucket", env=bucket.env)
    await_line(first, "held")
    second = start("-c", HOLDING % "bucket", env=bucket.env)
    assert finish(second, status=1)[1].endswith("Error: Busy.\n")
    bucket.put("run/.lock", b"", {"holder": "another"})  # As if the first had stalled.
    assert first.wait(60) == 1 and "another took gs://bucket/run/.lock" in first.stderr.read()
    assert bucket.objects["run/.lock"].resource["metadata"] == {"holder": "another"}


def test_of_two_runs_that_find_a_lock_dead_one_takes_it(bucket):
    race = """
from reid_jax import buckets
dead = buckets._read("gs://bucket/.lock")
print(*(buckets._replace("gs://bucket/.lock", dead, holder) for holder in "ab"))
"""
    bucket.put(".lock", b"", {"holder": "dead"})
    assert python(race, env=bucket.env) == "True False\n"


def test_a_missing_bucket_is_named(bucket, start):
    log = finish(start("-c", HOLDING % "misspelt", env=bucket.env), status=1)[1]
    assert "Error: Cannot write gs://misspelt/run/.lock" in log and "Traceback" not in log


def test_two_processes_run_with_data_and_workdir_in_a_bucket(bucket, start_two, people, tmp_path):
    cli("prepare", people, "--out", tmp_path / "data", "--size", 64, 32)
    for path in (tmp_path / "data").iterdir():
        bucket.put(f"data/{path.name}", path.read_bytes())
    flags = [f"--config={ROOT}/configs/fsp.py:demo", *QUICK, "--config.eval.methods=gru"]
    flags += ["--config.backbone.steps=20", "--config.data.root=gs://bucket/data"]
    processes = start_two(
        "-m", "reid_jax.main", *flags, "--workdir=gs://bucket/run", env=bucket.env
    )
    assert [finish(each)[0].count("Fixed Set Protocol: ") for each in processes] == [1, 0]
    assert len(bucket.names("run/manifests/.*")) == 1
    assert b"in 2 process" in bucket.objects["run/fsp/results.json"].data
    # The processes are on one host, so each shard and the training pixels are fetched once.
    fetched = re.findall(r"/o/(data/(?:reid|pixels).*)\?alt=media", "\n".join(bucket.requests))
    assert sorted(fetched) == bucket.names("data/(reid-.*|pixels-train.*)")
    code = "import sys, reid_jax; reid_jax.Run.load('gs://bucket/run').features().save(sys.argv[1])"
    python(code, tmp_path / "features.npz", env=bucket.env)
    assert np.isfinite(FeatureSet.load(tmp_path / "features.npz")["query"].features).all()


def test_a_listing_does_not_hide_what_another_process_then_writes(bucket, start):
    looking = """
from reid_jax import files
folder = files.absolute("gs://bucket/stage")
assert [path.name for path in folder.iterdir()] == ["model.json"]
input("listed\\n")
assert (folder / "done.json").exists() and files.read(folder / "done.json", 2, 3) == b"234"
"""
    bucket.put("stage/model.json", b"{}")
    process = start("-c", looking, env=bucket.env)
    await_line(process, "listed")
    bucket.put("stage/done.json", b"0123456")
    print(file=process.stdin, flush=True)
    finish(process)


@pytest.fixture
def follower(monkeypatch):
    """Be a process other than the leader, who has said that the stage is done."""
    monkeypatch.setattr(devices, "is_leader", lambda: False)
    monkeypatch.setattr(devices, "on_any_host", lambda *flags: [True])
    monkeypatch.setattr(files, "VISIBLE_SECONDS", 0.2)


def test_a_stage_that_nfs_remembers_as_missing_is_looked_up_again(follower, tmp_path, monkeypatch):
    stage, scandir = Stage(files.absolute(tmp_path), "backbone", {}), os.scandir

    def opening(folder):  # As on NFS, the file shows once its folder has been opened.
        if folder == stage.folder:
            files.write(stage.folder / "done.json", "{}")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", opening)
    assert stage.is_done() and (stage.folder / "done.json").exists()


def test_a_workdir_that_hosts_do_not_share_is_named(follower, tmp_path):
    with pytest.raises(UserError, match="workdir that all hosts share"):
        Stage(files.absolute(tmp_path), "backbone", {}).is_done()


def test_only_the_leaders_answer_counts(tmp_path, monkeypatch):
    stage = Stage(files.absolute(tmp_path), "backbone", {})
    stage.finish()
    monkeypatch.setattr(devices, "is_leader", lambda: False)
    assert not stage.is_done()


@pytest.mark.parametrize(
    ("backend", "joined", "cached"),
    [("gpu", True, False), ("gpu", False, True), ("tpu", True, True)],
)
def test_gpu_processes_keep_no_cache_that_only_some_might_have(
    backend, joined, cached, monkeypatch
):
    settings = {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(
        jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__)
    )
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: joined)
    devices.cache_compiled_code()
    assert bool(settings["jax_compilation_cache_dir"]) == cached
