"""ONNX out, ONNX in, and int8."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import QUICK, cli, refusal, results_of
from onnx.reference import ReferenceEvaluator
from pytorch import seeded

from reid_jax import FeatureSet, Run, StoredGallery, UserError
from reid_jax.data import images
from reid_jax.models import backbone
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.onnx import int8, runtime
from reid_jax.retrieval.embedder import Embedder
from reid_jax.retrieval.engines import JaxEngine, OnnxEngine
from reid_jax.workdir.keys import keyed
from reid_jax.workdir.model_files import StoredModel


def model_of(architecture):
    def weight(path, value):
        name = path[-1].key.replace("scale", "weight")
        return seeded.weight(f"{jax.tree_util.keystr(path)}.{name}", value.shape[::-1]).T

    variables = jax.tree.map_with_path(weight, Backbone(architecture).shapes())
    return StoredModel("backbone", keyed(architecture), variables)


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("tiny", size=(64, 32), stored_size=(32, 16), flip_average=True),
        Architecture(
            "tiny", "dense", size=(45, 31), stored_size=(100, 77), pooling="gem", ibn=True
        ),
        Architecture("alexnet", "dense", size=(67, 67), stored_size=(67, 67), unit_length=False),
        Architecture("dinov2_small", size=(28, 14), stored_size=(28, 14)),
    ],
    ids=lambda architecture: architecture.trunk,
)
def test_onnx_gives_what_flax_gives(architecture):
    stored, pixels = (
        model_of(architecture),
        np.resize(seeded.CROPS, (3, *architecture.stored_size, 3)),
    )
    embedder = Embedder(stored)
    assert isinstance(embedder.engine, OnnxEngine)
    expected = jax.jit(JaxEngine(architecture, None, "float32").apply)(stored.variables, pixels)
    np.testing.assert_allclose(embedder.embed(pixels), expected, atol=1e-5 * abs(expected).max())


def test_a_trunk_with_an_operation_that_has_no_translation_runs_in_jax(monkeypatch):
    monkeypatch.setitem(backbone.TRUNKS, "sorted", lambda: lambda x: x.sort(1)[:, 0, 0])
    plain = Architecture("sorted", "plain", size=(90, 37), stored_size=(90, 37), unit_length=False)
    embedder = Embedder(StoredModel("backbone", keyed(plain), {}))
    expected = (seeded.CROPS[:, :, 0].min(1) / 255 - plain.mean) / plain.std
    np.testing.assert_allclose(embedder.embed(seeded.CROPS), expected, atol=1e-5)
    with pytest.raises(UserError, match="uses sort"):
        _ = embedder.onnx


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    cli("export", run, "--format", "onnx", "--out", out := tmp_path_factory.mktemp("onnx"))
    (path,) = out.iterdir()
    return path


def test_an_export_stands_alone_in_another_runtime(run, exported):
    proto = onnx.load(exported)
    onnx.checker.check_model(proto, full_check=True)
    assert sum(node.op_type == "Conv" for node in proto.graph.node) == 2 * 9  # With the mirror.
    card = json.loads(proto.metadata_props[0].value)
    assert card["resize"] == "bilinear"
    for count in (1, 2):
        pixels = np.resize(seeded.CROPS, (count, *card["size"], 3))
        (features,) = ReferenceEvaluator(proto).run(None, {"pixels": pixels})
        np.testing.assert_allclose(features, Run.load(run).embed(pixels), atol=1e-5)


def test_an_export_scores_as_its_run_and_knows_its_training_images(run, people, exported, tmp_path):
    data = [f"--config.data.root={people}", "--workdir", tmp_path]
    rows = []
    for model in (run, exported):
        cli("run", "cmc", f"--config.model={model}", *data)
        rows.append(results_of(tmp_path, "cmc")["rows"])
    assert rows[0] == rows[1]
    assert "trained on" in refusal(
        "run", "cmc", f"--config.model={exported}", *data, "--config.data.resplit"
    )
    start = f"--config.backbone.weights={exported}"
    assert "can only embed" in refusal("run", "cmc", *QUICK, start, "--workdir", tmp_path)


def foreign(folder, shape="N,3,90,37", outputs="float[N,3,1,1] y", **stated):
    """A network that gives each channel's mean, and what its user states of it."""
    axes = "2,3" if shape.split(",")[1] == "3" else "1,2"
    text = f"""<ir_version: 6, opset_import: ["": 11]> net (float[{shape}] x) => ({outputs}) {{
        y = ReduceMean<axes=[{axes}]>(x)
        z = Neg(y)
    }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "net.onnx")
    if stated:
        (folder / "net.onnx.json").write_text(json.dumps(stated))
    return folder / "net.onnx"


RAW = {"channels": "rgb", "white": 255, "mean": [0, 0, 0], "std": [1, 1, 1]}
TINTED = (seeded.CROPS // np.uint8([1, 2, 4]))[[0, 1, 0, 0, 1]]
MEANS = TINTED.mean((1, 2))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (RAW, MEANS),
        (RAW | {"shape": "3,3,90,37", "outputs": "float[3,3,1,1] y"}, MEANS),
        (RAW | {"shape": "N,H,W,3", "outputs": "float[N,1,1,3] y", "size": [90, 37]}, MEANS),
        (RAW | {"channels": "bgr", "mean": [1, 2, 3]}, MEANS[:, ::-1] - [1, 2, 3]),
        (
            RAW | {"white": 1, "mean": [0.1, 0, 0], "std": [2, 1, 4]},
            (MEANS / 255 - [0.1, 0, 0]) / [2, 1, 4],
        ),
        (RAW | {"unit_length": True}, MEANS / np.linalg.norm(MEANS, axis=1, keepdims=True)),
        (RAW | {"outputs": "float[N,3,1,1] y, float[N,3,1,1] z", "output": "z"}, -MEANS),
    ],
)
def test_another_tools_network_gets_the_preprocessing_that_is_stated(options, expected, tmp_path):
    features = Run.load(foreign(tmp_path, **options)).embed(TINTED)
    np.testing.assert_allclose(features, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"State its channels, white, mean, std in .*net.onnx.json"),
        (RAW | {"shape": "N,3,H,W"}, "State its size"),
        (RAW | {"size": [64, 32]}, r"takes the size \(90, 37\), not"),
        (RAW | {"channels": "yuv"}, "Choose from: rgb, bgr"),
        (RAW | {"std": [0, 1, 1]}, "above 0"),
        (RAW | {"shape": "N,512"}, "takes inputs of the shapes"),
        (RAW | {"outputs": "float[N,3,1,1] y, float[N,3,1,1] z"}, "has the outputs y, z"),
    ],
)
def test_preprocessing_is_never_guessed(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Run.load(foreign(tmp_path, **options)).embed(TINTED)


def test_an_integer_input_takes_only_values_that_it_can_hold(tmp_path):
    text = """<ir_version: 6, opset_import: ["": 11]> net (uint8[N,3,90,37] x) => (float[N,3] y) {
        f = Cast<to=1>(x)
        y = ReduceMean<axes=[2,3], keepdims=0>(f)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    path.with_suffix(".onnx.json").write_text(json.dumps(RAW))
    np.testing.assert_allclose(Run.load(path).embed(TINTED), MEANS, rtol=1e-4)
    for wrong in ({"white": 1}, {"mean": [128] * 3}):
        path.with_suffix(".onnx.json").write_text(json.dumps(RAW | wrong))
        with pytest.raises(UserError, match="takes uint8, which cannot hold"):
            Run.load(path).embed(TINTED)


@pytest.mark.parametrize("card", ["[1]", '{"format_version": 1}'])
def test_a_spoilt_description_is_refused(card, exported, tmp_path):
    proto = onnx.load(exported)
    proto.metadata_props[0].value = card
    onnx.save(proto, tmp_path / "net.onnx")
    with pytest.raises(UserError, match=r"net.onnx .* again"):
        Run.load(tmp_path / "net.onnx").embed(TINTED)


@pytest.mark.parametrize("length", [0, 5000])
def test_a_cut_off_onnx_file_is_refused(length, exported, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:length])
    with pytest.raises(UserError, match=r"cut.onnx cannot be read as ONNX"):
        Run.load(tmp_path / "cut.onnx").embed(TINTED)


def nearest(capsys, image, gallery, *flags):
    capsys.readouterr()
    cli("search", image, "--gallery", gallery, "--method=mean", "--format=json", *flags)
    # The root of float32's rounding is some ten-thousandths.
    return pytest.approx(json.loads(capsys.readouterr().out)["hits"][0]["distance"], abs=1e-3)


def test_a_gallery_keeps_a_foreign_network_with_its_preprocessing(people, tmp_path, capsys):
    (tmp_path / "net").mkdir()
    cli("gallery", "add", tmp_path / "site", people, "--model", foreign(tmp_path / "net", **RAW))
    shutil.rmtree(tmp_path / "net")
    image = people / StoredGallery(tmp_path / "site").list()[0].path
    assert nearest(capsys, image, tmp_path / "site") == 0


def test_a_gallery_in_int8_gives_a_crop_one_vector(run, people, tmp_path, capsys):
    site = StoredGallery(tmp_path / "site")
    cli("gallery", "add", site.folder, people, "--model", run, "--precision", "int8")
    image, exact = people / site.list()[0].path, Run.load(run)
    moved = np.linalg.norm(site.model.embed([image]) - exact.embed([image]))
    assert 2e-3 < moved < 0.1
    # It still tells the training people that the model saw from those that it did not.
    seen = exact.features()["train"].held_out
    assert sum(entry.unseen for entry in site.list(train=True)) == seen.sum() > 0

    (more := tmp_path / "more").mkdir()
    images.from_array(seeded.CROPS[0]).save(more / "new.png")
    cli("gallery", "add", site.folder, more, "--model", run)
    for query in (image, more / "new.png"):
        for flags in ((), ("--model", run)):
            assert nearest(capsys, query, site.folder, *flags) == 0
    assert "gallery embed" in refusal("gallery", "add", site.folder, more, "--precision=float32")
    with pytest.raises(UserError, match="is in int8"):
        exact.gallery(site.folder)

    cli("gallery", "embed", site.folder, "--model", run)
    assert site.model.int8
    cli("gallery", "embed", site.folder, "--precision=float32")
    np.testing.assert_array_equal(site.model.embed([image]), exact.embed([image]))
    cli("gallery", "embed", site.folder, "--precision=int8")
    assert site.model.int8 and nearest(capsys, image, site.folder) == 0


def test_int8_gives_one_vector_whichever_arithmetic_a_cpu_needs(run, people, monkeypatch):
    paths = sorted(people.rglob("*.jpg"))[::20]
    rounded = Run.load(run).calibrated(lambda row: paths[row].read_bytes(), len(paths))
    here = rounded.embed(paths[:4])
    monkeypatch.setattr(runtime, "_int8_overflows", lambda: True)
    elsewhere = rounded.with_int8(dataclasses.replace(rounded.int8))
    np.testing.assert_allclose(elsewhere.embed(paths[:4]), here, atol=1e-6)


def test_a_feature_file_in_int8_is_searched_in_int8(run, people, tmp_path, capsys):
    out, vectors = tmp_path / "f.npz", []
    for precision in ("int8", "float32"):
        cli("embed", people, "--model", run, "--out", out, "--precision", precision)
        gallery = FeatureSet.load(out)["gallery"]
        assert nearest(capsys, people / gallery.path[0], out, "--model", run) == 0
        if precision == "int8":
            assert "made in int8" in refusal("gallery", "add", tmp_path / precision, out)
        cli("gallery", "add", tmp_path / precision, out, "--model", run)
        assert nearest(capsys, people / gallery.path[0], tmp_path / precision) == 0
        vectors.append(gallery.features)
    assert 1e-3 < abs(vectors[0] - vectors[1]).max() < 0.1


def test_int8_is_refused_where_it_is_slower_or_costs_accuracy(run, people, tmp_path, monkeypatch):
    def refused(model, crops=people):
        return refusal(
            "embed", crops, "--model", model, "--precision=int8", "--out", tmp_path / "f.npz"
        )

    assert "would not make" in refused(seeded.checkpoint("osnet_x0_25", tmp_path))
    (few := tmp_path / "few").mkdir()
    shutil.copy(next(people.rglob("*.jpg")), few)
    assert "at least 24 crops, and there are 1" in refused(run, few)
    monkeypatch.setattr(int8, "MAX_ERROR", 1e-3)
    assert "costs accuracy" in refused(run)


@pytest.mark.parametrize("verb", ["embed", "gallery"])
def test_each_image_is_decoded_once(verb, run, people, tmp_path, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *each: decoded.append(each) or decode(*each))
    words = (
        ["embed", people, "--out", tmp_path / "f.npz"]
        if verb == "embed"
        else ["gallery", "add", tmp_path / "site", people]
    )
    cli(*words, "--model", run, "--as-gallery", "--skip-bad-images")
    assert len(decoded) == len(list(people.rglob("*.jpg")))
