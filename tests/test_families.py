"""Other tools' checkpoints, against features that those tools gave (peers/families.py)."""

import json

import numpy as np
import pytest
import safetensors.numpy
from conftest import QUICK, cli, refusal
from flax.traverse_util import flatten_dict
from jax.random import key
from pytorch import seeded

from reid_jax import Run, UserError
from reid_jax.experiments.pipeline import Pipeline


def state(path, **settings):
    path.with_name(f"{path.name}.json").write_text(json.dumps(settings))
    return path


def assert_as_its_tool(name, features):
    expected = np.array(seeded.families()[name]["features"])
    tolerance = 1e-4 * abs(expected).max()
    assert abs(expected[0] - expected[1]).max() > 5 * tolerance  # So the pixels matter.
    np.testing.assert_allclose(seeded.sample(features), expected, atol=tolerance)


@pytest.mark.parametrize("name", seeded.families())
def test_each_family_gives_its_own_tools_features(name, tmp_path):
    path = state(seeded.checkpoint(name, tmp_path), **seeded.STATED.get(name, {}))
    assert_as_its_tool(name, Run.load(path).embed(seeded.CROPS))
    path.unlink()  # Together they are 3 GB.


@pytest.mark.parametrize("name", ["osnet_ain_x0_25", "fast_reid_sbs_R50-ibn"])
def test_jax_gives_them_too(name, tmp_path):
    run = Run.load(seeded.checkpoint(name, tmp_path))
    features = run.embedder.in_jax().embed(seeded.CROPS)
    assert_as_its_tool(name, features)
    assert features.flags.writeable


def test_what_a_file_does_not_record_is_said_until_it_is_stated(tmp_path, capsys):
    path = seeded.checkpoint("layumi", tmp_path)
    assert Run.load(path).embedder.architecture.last_stride == 2
    assert "layumi's baseline, with its usual last_stride 2" in capsys.readouterr().err
    assert Run.load(state(path, last_stride=1)).embedder.architecture.last_stride == 1
    assert "its usual" not in capsys.readouterr().err


def test_an_older_fast_reid_file_brings_its_own_normalisation(tmp_path):
    mean, std = np.full((2, 1, 3, 1, 1), 127.5, "f4")
    path = seeded.checkpoint(
        "fast_reid_bagtricks_R50", tmp_path, pixel_mean=mean, pixel_std=std / 2
    )
    architecture = Run.load(path).embedder.architecture
    assert (architecture.mean, architecture.std) == ((0.5,) * 3, (0.25,) * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"stride": 1}', "has no use for stride. It takes: .*last_stride"),
        ('{"size": "256x128"}', r'gives size as "256x128". Write it like \[256, 128\]'),
        ("size: 3", "is not a JSON object"),
    ],
)
def test_a_faulty_statement_is_refused(text, message, tmp_path):
    path = seeded.checkpoint("osnet_x0_25", tmp_path)
    (tmp_path / f"{path.name}.json").write_text(text)
    with pytest.raises(UserError, match=f"safetensors.json {message}"):
        Run.load(path).embed(seeded.CROPS)


def test_a_file_that_fits_no_family_is_refused_with_those_that_do(tmp_path):
    safetensors.numpy.save_file({"features.0.weight": np.ones(3)}, tmp_path / "a.safetensors")
    extended = seeded.checkpoint("osnet_x0_25", tmp_path, **{"attention.weight": np.ones(3)})
    for path, cause in ((tmp_path / "a.safetensors", "fits no"), (extended, "attention.weight")):
        message = refusal("export", path, "--out", tmp_path / "out")
        assert all(word in message for word in (cause, "OSNet", "layumi", "SBS", "PersonViT"))


def fine_tuned(weights, workdir, *flags):
    still = ["--config.backbone.steps=1", "--config.backbone.learning_rate=0"]
    cli(
        "run",
        "cmc",
        *QUICK,
        "--config.backbone.validations=0",
        *still,
        f"--config.backbone.weights={weights}",
        *flags,
        "--workdir",
        workdir,
    )
    return Run.load(workdir)


def test_training_starts_from_a_checkpoints_architecture_and_head(tmp_path, monkeypatch):
    # An OSNet's step takes a minute to compile, and only its start is checked.
    monkeypatch.setattr(Pipeline, "fit", lambda _, task, stage: task.initial_variables(key(0)))
    path = seeded.checkpoint("osnet_ain_x0_25", tmp_path)
    start, run = Run.load(path), fine_tuned(path, tmp_path / "run", "--config.backbone.size=64,32")
    architecture = run.embedder.architecture
    assert (architecture.trunk, architecture.head) == ("osnet_ain_x0_25", "fc512")
    assert architecture.size == (64, 32)
    before, after = (flatten_dict(each.backbone.variables["params"]) for each in (start, run))
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_training_starts_from_a_run_and_may_change_the_head(run, tmp_path):
    tuned = fine_tuned(run, tmp_path, "--config.backbone.head=dense").backbone.variables["params"]
    start = Run.load(run).backbone.variables["params"]
    assert set(tuned) == {"trunk", "embedding"}
    np.testing.assert_array_equal(*(each["trunk"]["conv1"]["kernel"] for each in (tuned, start)))
    other = [f"--config.backbone.weights={run}", "--config.backbone.trunk=resnet18"]
    assert "has the trunk tiny" in refusal("run", "cmc", *QUICK, *other, "--workdir", tmp_path)
