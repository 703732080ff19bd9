"""Other tools' weights, against files and features from PyTorch itself (pytorch/make.py)."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import QUICK, ROOT, cli, results_of
from flax.traverse_util import flatten_dict
from pytorch import seeded

from reid_jax import Run, UserError
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.pretrained import (
    import_checkpoint,
    import_trunk,
    read_weights,
    resize_positions,
)

FILES = ROOT / "tests/pytorch"
GRID = np.arange(24).reshape(2, 3, 4) / 8 - 1
LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@pytest.mark.parametrize("name", ["zip.pth", "before_1.6.pth", "state.safetensors", "tar.pth"])
def test_every_format_gives_the_values_that_pytorch_saved(name):
    expected = {"whole": GRID, "view": GRID[1, 1:, ::2].T}
    if name != "tar.pth":
        expected |= {"half": GRID, "bfloat": GRID, "double": GRID, "count": 7}
    weights = read_weights(str(FILES / name))
    assert set(weights) == set(expected)
    for key, values in expected.items():
        np.testing.assert_array_equal(weights[key].astype(float), values)


def test_what_a_checkpoint_holds_beside_the_model_is_said(tmp_path, capsys):
    read_weights(str(shutil.copy(FILES / "zip.pth", tmp_path)))
    assert "beside `model_state_dict`: best, ema.state_dict." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [("two_parts.pth", r"several sets of weights \(encoder, head\)"), ("module.pth", "no state")],
)
def test_a_file_with_no_one_state_dict_is_refused(name, message):
    with pytest.raises(UserError, match=rf"{name} holds {message}"):
        read_weights(str(FILES / name))


@pytest.mark.parametrize("name", ["zip.pth", "before_1.6.pth", "state.safetensors"])
def test_a_cut_off_file_is_refused(name, tmp_path):
    (tmp_path / name).write_bytes((FILES / name).read_bytes()[:-30])
    with pytest.raises(UserError, match=rf"{name} .* Copy it again"):
        read_weights(str(tmp_path / name))


@functools.cache
def network(trunk):
    """Return a model, its variables' shapes, and its weights as PyTorch names and orders them."""
    model = Backbone(Architecture(trunk, "plain", size=(64, 32), unit_length=False))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), seeded.PICTURES, method="embed"))
    weights = {}
    for (_, _, *modules, leaf), value in flatten_dict(shapes).items():
        key = ".".join([*modules, LEAVES.get(leaf, leaf)])
        weights[key] = seeded.weight(key, value.shape[:1:-1] + value.shape[:2])
    return model, shapes, weights


def saved(tmp_path, weights):
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    return str(tmp_path / "w.safetensors")


def linear(name, outputs, inputs):
    return {f"{name}.weight": np.ones((outputs, inputs), "f4"), f"{name}.bias": np.ones(outputs)}


@pytest.mark.parametrize("trunk", ["resnet18", "resnet50"])
def test_imported_weights_give_torchvisions_features(trunk, tmp_path, capsys):
    model, shapes, weights = network(trunk)
    path = saved(tmp_path, weights | linear("classifier", 3, 2048))
    if trunk == "resnet18":
        variables = import_trunk(shapes, path, model.architecture)
    else:
        architecture, variables = import_checkpoint(path)
        assert (architecture.last_stride, architecture.unit_length) == (2, False)
    features = jax.jit(lambda v: model.apply(v, seeded.PICTURES, method="embed"))(variables)
    expected = json.loads((FILES / "features.json").read_text())[trunk]
    np.testing.assert_allclose(features[:, :16], expected, atol=1e-4, rtol=1e-4)
    assert "Left out 2 weight(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("embedding", "classifier"),
    [("classifier.embedding.0", "classifier.classifier.0"), ("fc", "classifier")],
)
def test_a_layer_that_makes_the_feature_is_never_dropped(tmp_path, embedding, classifier):
    head = linear(embedding, 8, 2048) | linear(classifier, 3, 8)
    with pytest.raises(UserError, match=f"Unexpected: .*{classifier}.weight"):
        import_checkpoint(saved(tmp_path, network("resnet50")[2] | head))


def test_two_networks_in_one_file_are_not_mixed(tmp_path):
    with pytest.raises(UserError, match="two networks"):
        read_weights(saved(tmp_path, {"model.a": np.ones(1), "base.a": np.zeros(1)}))


def test_resized_positions_keep_the_token_and_tell_rows_from_columns():
    places = np.indices((8, 8), np.float32).reshape(2, -1).T
    resized = resize_positions(np.vstack([[-5, -6], places])[None], (8, 8), (16, 8))[0]
    assert resized[0].tolist() == [-5, -6]
    rows, columns = resized[1:].T.reshape(2, 16, 8)
    np.testing.assert_allclose(columns, np.tile(np.arange(8), (16, 1)), atol=1e-5)
    np.testing.assert_allclose(rows[4:12, 0], np.arange(4, 12) / 2 - 0.25, atol=1e-5)


def test_a_run_that_only_scored_a_checkpoint_does_not_claim_its_training_images(run, tmp_path):
    stages = Run.load(run).stages
    assert Run(stages).training_signatures is not None
    assert Run(stages | {"backbone": tmp_path / "model.pth"}).training_signatures is None


def test_a_plain_resnet_starts_one_with_ibn_and_non_local_blocks(tmp_path):
    weights, architecture = (
        network("resnet18")[2],
        Architecture("resnet18", ibn=True, non_local=True),
    )
    variables = import_trunk(
        Backbone(architecture).shapes(), saved(tmp_path, weights), architecture
    )
    halves = variables["params"]["trunk"]["layer2.1"]["bn1"]
    joined = np.concatenate([halves["IN"]["scale"], halves["BN"]["scale"]])
    np.testing.assert_array_equal(joined, weights["layer2.1.bn1.weight"].astype("f4"))
    fresh = {p[2] for p, v in flatten_dict(variables).items() if not isinstance(v, np.ndarray)}
    assert {name[:3] for name in fresh} == {"NL_", "sca", "mea", "var"}  # And the neck's.


def test_a_hubs_weights_are_known_by_their_revision_or_content(people, tmp_path, monkeypatch):
    asked, weights = [], network("tiny")[2]

    def download(repository, file, revision):
        asked.append(revision)
        return saved(tmp_path, weights)

    def steps_trained(name):
        flags = [f"--config.data.root={people}", f"--config.backbone.weights={name}"]
        cli("run", "cmc:demo", *QUICK, *flags, "--workdir", tmp_path / "run")
        return results_of(tmp_path / "run", "cmc")["meta"]["steps_trained"]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *args, **options: None)
    read_weights("timm/resnet18.tv_in1k"), read_weights("maker/net@abc")
    assert len(asked[0]) == 40 and asked[1] == "abc"
    assert (steps_trained("maker/net"), steps_trained("maker/net")) == (60, 0)
    weights = weights | {"conv1.weight": -weights["conv1.weight"]}
    assert steps_trained("maker/net") == 60
    with monkeypatch.context() as as_released:
        as_released.setattr("reid_jax.models.pretrained.fingerprint", lambda name: name)
        assert steps_trained("maker/older") == 60
    weights = weights | {"conv1.weight": 2 * weights["conv1.weight"]}
    assert steps_trained("maker/older") == 0
