"""Feeds, devices and hosts change where the work is done, and never its result."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, cli, python, refusal

from reid_jax import UserError, devices
from reid_jax.data import feeds, images
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.layouts import load_dataset
from reid_jax.data.samplers import RandomImages
from reid_jax.data.tensorflow import import_tensorflow, import_tfds
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.trainer import Trainer

SIZE = (32, 16)  # Of the prepared pixels.
# Prints the first losses of a backbone that has augmentation, batch statistics and hard mining.
LOSSES = """
import sys
import jax, numpy as np
from reid_jax import devices
from reid_jax.data.augment import Augmentation
from reid_jax.data.feeds import Feed, Source
from reid_jax.retrieval.embedder import Embedder
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.trainer import Trainer

devices.join_hosts()
devices.cache_compiled_code()
pixels = np.random.default_rng(0).integers(255, size=(40, 32, 16, 3), dtype=np.uint8)
settings = BackboneSettings(
    trunk="tiny", size=(32, 16), stored_size=(32, 16), people_per_batch=4, images_per_person=2,
    dropout=0.2, augment=Augmentation(shift=0.1, erase=0.5), learning_rate=1e-5,
)
people = (np.arange(40) // 4).astype(str)
task = BackboneTask(settings, Source.of_array(pixels), people, 0, "float32")
trainer, feed = Trainer(task), Feed(sys.argv[1], task.source, task.sample, 3)
state, losses = trainer.initial_state(), []
for chunk, steps in zip(feed.chunks([0, 3]), (3, 1)):
    state, logs = trainer.advance(state, feed.table, chunk, np.int32(steps))
    losses += np.asarray(logs["loss"])[:steps].tolist()
assert trainer.advance._cache_size() == 1, "a short last chunk was compiled again"
features = Embedder(task.trained(jax.device_get(state.variables))).embed(list(pixels))
print(jax.device_count(), *losses, *features[::13, 0])
"""


def figures(output):
    return np.array(output.splitlines()[-1].split(), float)


@pytest.fixture(scope="module")
def one_device():
    return figures(python(LOSSES, "resident"))


def test_both_feeds_give_the_same_losses(one_device):
    np.testing.assert_array_equal(figures(python(LOSSES, "tf_data")), one_device)


def test_four_devices_give_one_devices_losses_and_features(one_device):
    no_onnx = "import sys; sys.modules.update(onnx=None, onnxruntime=None)"  # As on a bare host.
    four = figures(
        python(no_onnx + LOSSES, "resident", env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    )
    assert (one_device[0], four[0]) == (1, 4)
    np.testing.assert_allclose(four[1:], one_device[1:], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_float32_on_an_accelerator_asks_for_unrounded_convolutions(precision, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    settings = BackboneSettings(
        trunk="tiny", size=(32, 16), people_per_batch=2, images_per_person=2, triplet="none"
    )
    source = Source.of_array(np.zeros((4, 32, 16, 3), np.uint8))
    task = BackboneTask(settings, source, np.array(list("aabb")), 0, "float32")
    trainer, feed = Trainer(task, precision), Feed("resident", source, task.sample, 1)
    arguments = trainer.initial_state(), feed.table, next(feed.chunks([0])), np.int32(1)
    program = trainer.advance.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert {"HIGHEST" in line for line in convolutions} == {precision == "float32"}


def launch(*flags, interpreter=sys.executable):
    env = os.environ | {"PYTHON": str(interpreter)}
    done = subprocess.run(
        [ROOT / "launch/local.sh", *flags], env=env, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_streaming_their_shares_give_the_same(one_device, tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    stand_in = (
        tmp_path / "python"
    )  # Runs the script above where the launcher would run the main job.
    stand_in.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec {sys.executable} "$@"\n'
        f"exec {sys.executable} {tmp_path}/losses.py tf_data > {tmp_path}/out$REID_JAX_PROCESS_ID\n"
    )
    stand_in.chmod(0o755)
    launch("--processes", "2", interpreter=stand_in)
    for process in "01":
        two = figures((tmp_path / f"out{process}").read_text())
        assert two[0] == 2
        np.testing.assert_allclose(two[1:], one_device[1:], rtol=1e-5, atol=1e-5)


def dry_run(script, *flags):
    return subprocess.check_output([ROOT / "launch" / script, "--dry-run", *flags], text=True)


def test_the_cluster_scripts_pass_their_flags_on():
    slurm = dry_run("slurm.sh", "--nodes", "2", "--gpus", "4", "--config.data.root=/my data")
    for part in (
        "--ntasks=8",
        "--gpus-per-node=4",
        "--requeue",
        "B:USR1@120",
        "'--config.data.root=/my data'",
    ):
        assert part in slurm
    tpu = dry_run("tpu.sh", "--tpu", "pod", "--zone", "z", "--workdir=gs://bucket/run")
    assert tpu.count("--worker=all") == 3 and "--workdir=gs://bucket/run" in tpu.splitlines()[-1]


@pytest.fixture(scope="module")
def prepared(people, tmp_path_factory):
    out = tmp_path_factory.mktemp("prepared") / "tfds"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reid_jax.data.layouts.prepared.SHARD_IMAGES", 100)
        cli("prepare", people, "--out", out, "--size", *SIZE)
    return out


def test_tfds_opens_a_prepared_data_set(prepared, people):
    source = load_dataset(people)
    examples = list(import_tfds().builder_from_directory(prepared).as_dataset(split="query"))
    assert len(examples) == len(source.split("query"))
    row = int(examples[5]["index"])
    assert examples[5]["person"].numpy().decode() == source.records.person[row]
    difference = examples[5]["image"].numpy().astype(int) - source.pixels(np.array(row), (128, 64))
    assert np.abs(difference).mean() < 3  # The two JPEG decoders round differently.
    assert "not an empty folder" in refusal("prepare", people, "--out", prepared)


def test_a_prepared_data_set_is_the_same_data(prepared, people):
    source, shards = load_dataset(people), load_dataset(prepared)
    rows = np.arange(len(source))
    np.testing.assert_array_equal(shards.pixels(rows, (16, 8)), source.pixels(rows, (16, 8)))
    assert shards.fingerprint() == source.fingerprint()


def test_prepared_pixels_serve_only_the_size_and_filter_that_made_them(prepared, people, capsys):
    source, shards = load_dataset(people), load_dataset(prepared)
    rows = np.random.default_rng(0).integers(len(source), size=(3, 20))
    for size, filter, ready in [
        (SIZE, "bilinear", True),
        (SIZE, "bicubic", False),
        ((16, 8), "bilinear", False),
    ]:
        stored = Source.of_images(shards, size, filter)
        assert bool(stored.decoded) == ready
        np.testing.assert_array_equal(stored.read(rows), source.pixels(rows, size, filter))
    assert "--size 16 8 --resize bilinear" in capsys.readouterr().err


def refuse(*_, **__):
    raise AssertionError("This should not be needed.")


@pytest.mark.parametrize("splits", [["train"], ["query", "train", "gallery"]])
def test_prepared_data_streams_the_same_batches_without_python(
    splits, prepared, people, monkeypatch
):
    def feed(kind, root):
        parts = [Source.of_images(load_dataset(root).split(name)[::-2], SIZE) for name in splits]
        source = Source.joined(parts)
        return Feed(kind, source, RandomImages(np.arange(source.shape[0]), 8, 1, 0), 3)

    resident = feed("resident", people)
    monkeypatch.setattr(import_tensorflow(), "numpy_function", refuse)
    monkeypatch.setattr(images, "decode", refuse)
    monkeypatch.setattr(feeds, "STEPS_AHEAD", 6)
    load_dataset(prepared).decodable()
    streamed = feed("tf_data", prepared)
    for starts in (range(0, 15, 3), range(14, 18, 3)):
        for chunk, expected in zip(streamed.chunks(starts), resident.chunks(starts), strict=True):
            np.testing.assert_array_equal(chunk["person"], expected["person"])
            np.testing.assert_array_equal(chunk["items"], resident.table[expected["rows"]])


def test_cut_off_pixels_are_named(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path / "copy")
    os.truncate(tmp_path / "copy/pixels-train.uint8", 1000)
    with pytest.raises(UserError, match=r"pixels-train\.uint8 is missing or cut off"):
        Source.of_images(load_dataset(tmp_path / "copy").split("train"), SIZE)


def test_a_streams_bad_image_gives_its_own_message():
    def read(rows):
        raise UserError("a.jpg is damaged.")

    feed = Feed(
        "tf_data", Source((8, 2, 2, 3), np.uint8, read), RandomImages(np.arange(8), 4, 1, 0), 1
    )
    with pytest.raises(UserError, match=r"^a\.jpg is damaged\.$"):
        next(feed.chunks([0]))


@pytest.mark.parametrize(("count", "resident"), [(8, True), (2**20, False)])
def test_a_cpu_holds_only_images_that_easily_fit(count, resident):
    source = Source((count, 64, 32, 3), np.uint8, np.zeros((8, 64, 32, 3), np.uint8).__getitem__)
    feed = Feed("auto", source, RandomImages(np.arange(count), 4, 1, 0), 1)
    assert (feed.table is not None) == resident
