import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from tensorboardX.proto.event_pb2 import Event

from reid_jax.commands import main

ROOT = Path(__file__).parents[1]
# The demo, cut down to seconds. The resident feed spares most tests TensorFlow's import.
QUICK = [
    "--config.data.generated_people=45",
    "--config.data.held_out=0.4",
    "--config.data.feed=resident",
    "--config.backbone.steps=60",
    "--config.fusion.steps=20",
    "--config.fusion.width=32",
    "--config.fusion.patience=1000",  # So that a test knows how many steps are trained.
]

# Tests compile much and compute little, so quicker compiling is worth slower code.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keep off the network and out of the user's cache. Workers share compiled code."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ |= {"XDG_CACHE_HOME": str(base / "cache"), "JAX_PLATFORMS": "cpu"}
    from reid_jax import devices

    devices.cache_compiled_code()


def cli(*args):
    main([str(arg) for arg in args])


def refusal(*args):
    """Run a command that must stop with one message, and return the message."""
    with pytest.raises(SystemExit) as stopped:
        cli(*args)
    assert str(stopped.value.code).startswith("Error: ")
    return stopped.value.code


def command(*args):
    return [sys.executable, "-m", "reid_jax.main", *map(str, args)]


def python(code, *args, **options):
    """Run code in a fresh process, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def results_of(workdir, name="fsp"):
    return json.loads((workdir / name / "results.json").read_text())


def scalars(events):
    """Yield a TensorBoard file's points. Each record is a length, a checksum, data, a checksum."""
    while events:
        length = int.from_bytes(events[:8], "little")
        event, events = Event.FromString(events[12 : 12 + length]), events[16 + length :]
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)


def rows_by_key(rows):
    return {(row["protocol"], row["method"], row["k"]): row for row in rows}


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """The workdir of a finished run. Tests that would change it take a copy."""
    workdir = tmp_path_factory.mktemp("run")
    cli("run", "fsp", *QUICK, "--workdir", workdir)
    return workdir


@pytest.fixture(scope="session")
def people(run):
    """That run's CSV data set."""
    return run / "pedestrians-45"


@pytest.fixture(scope="module")  # Playwright holds this thread's event loop for as long.
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        # Emulating a GPU is slower than drawing without one.
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


def feature_arrays(seed=0, people=20, cameras=4, width=16, noise=0.9, seen=0.8, crops=2):
    """Return a feature file's arrays: noisy copies of each person, who walk the cameras in turn."""
    rng = np.random.default_rng(seed)
    casts, arrays = 0.3 * rng.normal(size=(cameras, width)), {}
    for splits in (["train"] * crops, ["query", *["gallery"] * crops]):
        looks, starts = rng.normal(size=(people, width)), rng.uniform(0, 5000, people)
        for person, camera in rng.permutation(np.argwhere(rng.random((people, cameras)) < seen)):
            for split in splits:
                feature = looks[person] + casts[camera] + noise * rng.normal(size=width)
                time = starts[person] + 60 * camera + rng.normal(0, 5)
                columns = {"features": feature, "person": person, "camera": camera, "time": time}
                for name, value in columns.items():
                    arrays.setdefault(f"{split}_{name}", []).append(value)
    return {
        key: np.array(values, np.float32 if key.endswith("features") else None)
        for key, values in arrays.items()
    }


@pytest.fixture
def feature_file(tmp_path):
    np.savez(tmp_path / "features.npz", **feature_arrays())
    return tmp_path / "features.npz"
