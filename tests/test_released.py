"""What users stored with a release still opens, whole. released/make.py made the files."""

import dataclasses
import json
import shutil
import sqlite3
import tarfile

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, cli, refusal, results_of, rows_by_key
from consoles import client_of, described, exported
from flax.traverse_util import flatten_dict

from reid_jax import FeatureSet, Run, UserError
from reid_jax.console.record import Record
from reid_jax.console.study import steps
from reid_jax.console.study_report import comparisons
from reid_jax.data.layouts import load_dataset
from reid_jax.experiments.recipes import RECIPES
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.retrieval.site import open_site
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.workdir.keys import keyed


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """Unpack the release's files in the working folder, and return the flags of its runs."""
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())["flags"]


def assert_scores_as_released(workdir, *flags):
    released = rows_by_key(results_of(workdir)["rows"])
    methods = "--config.eval.methods=single,mean,max_prob,gru,gru_mloss"
    cli("run", "fsp:demo", *flags, methods, "--workdir", workdir, "--eval_only")
    rows = rows_by_key(results_of(workdir)["rows"])
    assert len(rows) == 20
    for key, row in rows.items():
        assert row["mAP"] == pytest.approx(released[key]["mAP"], abs=0.05)


def test_a_finished_run_keeps_every_stage(flags, tmp_path):
    before = set(tmp_path.glob("finished/stages/*"))
    assert_scores_as_released(tmp_path / "finished", *flags)
    assert set(tmp_path.glob("finished/stages/*")) == before


def test_eval_only_finds_a_run_whose_recipe_has_been_retuned(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES["demo"]["backbone"], "learning_rate", 1e-3)
    monkeypatch.setitem(RECIPES["demo"]["backbone"], "dropout", 0.1)
    monkeypatch.setitem(RECIPES["demo"]["fusion"], "batch_size", 8)
    assert_scores_as_released(tmp_path / "finished", *flags)
    meta = results_of(tmp_path / "finished")["meta"]
    assert meta["config"]["backbone"]["learning_rate"] == 4e-3
    assert "fusion.batch_size=32" in meta["notes"][-1]
    insisting = [*flags, "--config.backbone.dropout=0.1", "--workdir=finished", "--eval_only"]
    assert "stages/backbone-" in refusal("run", "fsp:demo", *insisting)


def test_a_stopped_run_resumes_to_the_same_model(flags, tmp_path):
    cli("run", "cmc:demo", *flags, "--workdir=stopped")
    assert results_of(tmp_path / "stopped", "cmc")["meta"]["steps_trained"] == 120 - 90
    resumed, unbroken = (Run.load(run).features()["query"] for run in ("stopped", "finished"))
    # Another processor rounds otherwise.
    assert (resumed.features * unbroken.features).sum(1).min() > 0.999


def test_a_feature_file_and_an_export_still_belong_together(flags):
    stored, features = np.load("features.npz"), Run.load("export").features("features.npz")
    for name in set(stored) - {"format_version", "model", "root"}:
        split, column = name.split("_", 1)
        np.testing.assert_array_equal(getattr(features[split], column), stored[name])
    embedded = Run.load("export").embed([f"people/{path}" for path in stored["query_path"][:3]])
    np.testing.assert_allclose(embedded, stored["query_features"][:3], atol=1e-4)
    assert set(FeatureSet.load("features.npz").splits) == {"train", "query", "gallery"}


def test_prepared_data_gives_its_sources_records_pixels_and_stages(flags, tmp_path):
    prepared, source = load_dataset("prepared"), load_dataset("people")
    assert prepared.records.rows() == source.records.rows()
    rows = np.arange(len(source))
    assert (prepared.pixels(rows, (64, 32)) == source.pixels(rows, (64, 32))).all()
    assert_scores_as_released(tmp_path / "finished", *flags, "--config.data.root=prepared")


def test_an_imported_model_keeps_its_fingerprint(tmp_path):
    model, pixels = Backbone(Architecture(head="plain")), np.zeros((1, 64, 32, 3), np.uint8)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), pixels, method="embed"))
    leaves = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    weights = {}
    for (_, _, *modules, leaf), value in flatten_dict(shapes).items():
        shape = value.shape[:1:-1] + value.shape[:2]
        weights[".".join([*modules, leaves.get(leaf, leaf)])] = np.ones(shape, np.float16)
    safetensors.numpy.save_file(weights, tmp_path / "ones.safetensors")
    assert Run.load(tmp_path / "ones.safetensors").embedder.fingerprint == "dabed1966be8e0f0"


def test_a_new_setting_joins_a_key_only_once_it_is_changed():
    @dataclasses.dataclass(frozen=True)
    class Later(BackboneSettings):
        novelty: float = 0.3

    assert keyed(Later()) == keyed(BackboneSettings())
    assert keyed(Later(novelty=0.5)) == keyed(BackboneSettings()) | {"novelty": 0.5}


def exports(gallery, log=None):
    client = client_of(open_site("finished", gallery, "people"), log)
    assert [len(described(client, number)["route"]) for number in (1, 2)] == [3, 3]
    assert described(client, 1)["method"] == "mean" and described(client, 1)["owner"] is None
    assert client.get("/api/searches/2/picture").headers["content-type"] == "image/jpeg"
    return [client.get(f"/api/searches/{number}/export").text for number in (1, 2)]


@pytest.mark.parametrize("embedded_again", [False, True])
def test_a_console_log_keeps_every_decision(flags, tmp_path, embedded_again):
    if embedded_again:
        with open("people/records.csv", "a") as table:
            table.write("new.jpg,,gate,gallery,\n")
        shutil.copy(min(tmp_path.glob("people/hall/*")), "people/new.jpg")
        cli("embed", "people", "--model", "finished", "--out", "features.npz")
    expected = json.loads((tmp_path / "expected.json").read_text())["exports"]
    assert exports("features.npz") == exports("features.npz") == expected


def test_a_confirmation_does_not_pass_to_a_picture_that_replaced_its_own(flags, tmp_path):
    export = json.loads((tmp_path / "expected.json").read_text())["exports"][0]
    confirmed = export.splitlines()[3].split(",")[3]
    shutil.copy(min(tmp_path.glob("people/hall/*")), f"people/{confirmed}")
    cli("embed", "people", "--model", "finished", "--out", "features.npz")
    client = client_of(open_site("finished", "features.npz"))
    assert len(described(client, 1)["route"]) == 2 and confirmed in str(exported(client, 1))


def test_a_released_log_keeps_one_state_for_a_camera_and_the_arms_of_its_study(flags, tmp_path):
    with sqlite3.connect(next(tmp_path.glob("console-*.sqlite"))) as log:
        log.execute("UPDATE searches SET study = 1, method = iif(id = 1, 'max', 'single')")
        for kind in ("absent", "confirm"):  # That release took "not here" after either.
            log.execute(
                "INSERT INTO events (at, search, kind, camera, row) SELECT at, 1, 'absent', "
                "camera, -1 FROM events WHERE search = 1 AND kind = ? ORDER BY id DESC LIMIT 1",
                [kind],
            )
    client = client_of(open_site("finished", "features.npz", "people"))
    expected = json.loads((tmp_path / "expected.json").read_text())["exports"][0]
    assert client.get("/api/searches/1/export").text == expected
    history = client.get("/api/searches/1/export?format=json").json()["history"]
    assert [event["action"] for event in history].count("absent") == 3
    ((fused, plain),) = comparisons(client.service.log)
    assert (fused.method, len(fused.steps), plain.method, len(plain.steps)) == (
        "max",
        2,
        "single",
        2,
    )


def test_a_released_study_keeps_its_long_steps_and_gains_accuracy(flags, tmp_path):
    with sqlite3.connect(next(tmp_path.glob("console-*.sqlite"))) as log:
        log.execute("UPDATE searches SET study = 1, at = 0")
        log.execute("UPDATE events SET at = 90 * id")  # Its page sent nothing between actions.
    site = open_site("finished", "features.npz", "people")
    client = client_of(site)
    own = list(steps(record := Record(client.service.log, 1)))
    assert len(own) == 2 and all(step.seconds >= 90 for step in own)
    (sought,) = site.queries.person[site.queries.path == record.start["path"]]
    confirmed = [row["person"] for row in exported(client, 1) if row["decision"] == "confirm"]
    assert [step.correct for step in own] == [person == sought for person in confirmed]


def test_a_console_log_is_not_read_against_another_gallery(flags, tmp_path):
    (log,) = tmp_path.glob("console-*.sqlite")
    before = log.read_bytes()
    cli("embed", "people", "--model", "finished", "--out", "other.npz", "--as-gallery")
    with pytest.raises(UserError, match="its own feature file"):
        exports("other.npz", str(log))
    assert log.read_bytes() == before
