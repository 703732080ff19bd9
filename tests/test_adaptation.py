"""Adapting with no labels, on generated people under another site's light."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import cli, refusal, results_of
from PIL import Image
from pytorch import seeded

from reid_jax import Run, StoredGallery, losses
from reid_jax.data import feeds, pedestrians
from reid_jax.data.samplers import AcrossCameras
from reid_jax.retrieval.known_pairs import KnownPairs
from reid_jax.training import adaptation, fit, unlabelled
from reid_jax.training.unlabelled import Unlabelled

STEPS = ["--steps", 16]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A CSV of more people, in which each camera has a tint that the run's model never saw."""
    pedestrians.generate(folder := tmp_path_factory.mktemp("site"), 200)
    tints = np.random.default_rng(0).uniform(0.7, 1.1, (10, 3))
    for camera, tint in zip(sorted(filter(lambda path: path.is_dir(), folder.iterdir())), tints):
        for path in camera.iterdir():
            Image.fromarray((np.asarray(Image.open(path)) * tint).clip(0, 255).astype("u1")).save(
                path
            )
    return folder


def rows_of(site, split="train"):
    rows = csv.DictReader((site / "records.csv").read_text().splitlines())
    return [row | {"path": site / row["path"]} for row in rows if row["split"] == split]


def written(path, rows, columns=("path", "camera", "time")):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def adapted(source, run, out, *flags):
    cli("adapt", source, "--model", run, "--out", out, *flags)
    return Run.load(out)


@pytest.fixture(scope="module")
def briefly(site, run, tmp_path_factory):
    return adapted(site, run, tmp_path_factory.mktemp("adapted"), *STEPS)


def test_it_gains_on_new_cameras_and_reports_what_it_found(site, run, tmp_path):
    flags = [
        f"--config.model={run}",
        f"--config.data.root={site}",
        "--config.adapt.steps=120",
        "--config.adapt.rounds=2",
        "--config.adapt.learning_rate=2e-3",
    ]
    cli("run", "adapt", *flags, "--workdir", tmp_path)
    results = results_of(tmp_path, "adapt")
    score = {(row["model"], row["method"]): row["mAP"] for row in results["rows"]}
    assert score["after", "single"] > score["before", "single"] + 10
    found, people = results["adaptation"], len({row["person"] for row in rows_of(site)})
    assert found["people"] == pytest.approx(people, rel=0.15)
    assert people / 2 < max(route["people"] for route in found["journeys"]) <= people
    page = (tmp_path / "adapt/report.html").read_text()
    assert "Travel times that it learned" in page and page.count('alt="crop"') > 40
    before, after = score["before", "single"], score["after", "single"]
    assert f"<code>single</code> is {after:.1f}, {after - before:.1f} [" in page

    assert set(Run.load(tmp_path).stages) == {"backbone", "features", "images"}  # No stale GRU.
    cli("run", "adapt", *flags, "--workdir", tmp_path, "--eval_only")
    assert results_of(tmp_path, "adapt")["rows"] == results["rows"]


def test_a_copy_across_the_split_is_noted_and_loses_no_work(site, run, tmp_path, capsys):
    copy = shutil.copy(rows_of(site, "gallery")[0]["path"], tmp_path / "copy.jpg")
    rows = [row for split in ("train", "query", "gallery") for row in rows_of(site, split)]
    rows.append(rows[0] | {"path": copy})
    table = written(tmp_path / "all.csv", rows, ("path", "camera", "person", "split"))
    flags = [f"--config.model={run}", f"--config.data.root={table}", "--config.adapt.steps=1"]
    cli("run", "adapt", *flags, "--workdir", tmp_path / "run")
    assert "1 test image(s) are copies" in capsys.readouterr().out


def test_it_writes_an_ordinary_run_that_knows_its_crops(briefly, site, run, tmp_path):
    features = briefly.embed([row["path"] for row in rows_of(site)[:3]])
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, rtol=1e-5)
    before, after = (
        each.backbone.variables["params"]["trunk"] for each in (Run.load(run), briefly)
    )
    changed = {
        name
        for name in before
        if not jax.tree.all(jax.tree.map(np.array_equal, before[name], after[name]))
    }
    assert changed == {"layer2.0", "layer3.0"}
    scoring = [
        "run",
        "cmc",
        f"--config.model={briefly.name}",
        f"--config.data.root={site}",
        "--workdir",
        tmp_path,
    ]
    cli(*scoring)
    assert "trained on" in refusal(*scoring, "--config.data.resplit")


def test_its_report_is_private_and_never_lands_in_a_file(briefly, site, run):
    assert (Path(briefly.name) / "adapt").stat().st_mode & 0o077 == 0
    assert "folder of its own" in refusal(
        "adapt", site, "--model", run, "--out", site / "records.csv"
    )


def test_a_model_that_is_kept_keeps_its_features(site, tmp_path):
    model = seeded.checkpoint("osnet_x0_25", tmp_path)  # They are not of unit length.
    kept = adapted(written(tmp_path / "crops.csv", rows_of(site)[:9]), model, tmp_path / "run")
    assert kept.embedder.fingerprint == Run.load(model).embedder.fingerprint


def test_scrambled_labels_names_and_order_change_nothing(briefly, site, run, tmp_path):
    rng, rows = np.random.default_rng(0), rows_of(site)
    rows = [rows[index] for index in rng.permutation(len(rows))]
    for index, row in enumerate(rows):
        row["path"] = shutil.copy(row["path"], tmp_path / f"{index}.jpg")
        row["person"] = rng.integers(30)
    scrambled = written(tmp_path / "scrambled.csv", rows, ("path", "camera", "time", "person"))
    again = adapted(scrambled, run, tmp_path / "run", *STEPS)
    assert again.embedder.fingerprint == briefly.embedder.fingerprint


@pytest.mark.parametrize("stop", [2, 5])  # At the end of a round, and inside one.
def test_it_resumes_exactly_whether_its_pixels_are_held_or_not(
    stop, briefly, site, run, tmp_path, monkeypatch, capsys
):
    calls = iter(range(1, 100))
    monkeypatch.setattr(fit.Loop, "chunk_length", 1)
    monkeypatch.setattr(
        fit.devices, "on_any_host", lambda *flags: [len(flags) == 2 and next(calls) == stop, False]
    )
    with pytest.raises(SystemExit):
        adapted(site, run, tmp_path, *STEPS)
    monkeypatch.setattr(unlabelled, "MAX_HELD_BYTES", 0 if stop == 5 else 2**31)
    monkeypatch.setattr(feeds, "HOST_BYTES", 0 if stop == 5 else 2**31)
    assert adapted(site, run, tmp_path, *STEPS).embedder.fingerprint == briefly.embedder.fingerprint
    assert f"from step {stop}." in capsys.readouterr().err


def one_camera_each(rows):
    cameras = sorted({row["camera"] for row in rows})
    people = sorted({row["person"] for row in rows})
    return [
        row for row in rows if row["camera"] == cameras[people.index(row["person"]) % len(cameras)]
    ]


@pytest.mark.parametrize(
    ("choose", "reason"),
    [
        (lambda rows: rows[:100], "at least 300 crops, and there are 100"),
        (lambda rows: [row | {"camera": "door"} for row in rows], "these crops name one"),
        (one_camera_each, "share nobody"),
    ],
)
def test_it_keeps_the_model_where_it_could_only_do_harm(
    choose, reason, site, run, tmp_path, capsys
):
    rows = choose(rows_of(site) + rows_of(site, "gallery") + rows_of(site, "query"))
    kept = adapted(written(tmp_path / "crops.csv", rows), run, tmp_path / "run")
    assert (
        reason in capsys.readouterr().out
        and reason in (tmp_path / "run/adapt/report.html").read_text()
    )
    assert kept.embedder.fingerprint == Run.load(run).embedder.fingerprint


def test_a_gallery_brings_its_model_its_pictures_and_its_operators_decisions(
    site, run, tmp_path, monkeypatch
):
    gallery = StoredGallery(tmp_path / "site")
    gallery.add(written(tmp_path / "crops.csv", rows_of(site)), model=run)
    # An operator who joins two strangers, and parts a person's first two crops.
    same, different = np.array([[0, 500]]), np.array([[0, 1]])
    monkeypatch.setattr(StoredGallery, "known_pairs", lambda *_: KnownPairs(same, different))
    found, cluster = [], adaptation.cluster
    monkeypatch.setattr(
        adaptation, "cluster", lambda *each: found.append(cluster(*each)) or found[-1]
    )
    cli("adapt", gallery.folder, "--out", tmp_path / "run", "--steps", 1)

    checksums = Unlabelled.read(gallery.folder).dataset.records.path.tolist()
    person = [
        found[0].people.person[checksums.index(gallery.list()[row].checksum)] for row in (0, 500, 1)
    ]
    assert person[0] == person[1] != person[2]
    assert gallery.embed(tmp_path / "run") == len(checksums)
    assert (
        json.loads((tmp_path / "run/adapt/results.json").read_text())["meta"]["steps_trained"] == 1
    )


def test_more_people_than_proxies_take_turns(site, run, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_PROXIES", 120)
    crops, settings = Unlabelled.read(site), adaptation.AdaptSettings(steps=12)
    task = adaptation.AdaptTask(
        settings, Run.load(run).backbone, crops, crops.source((64, 32), "bilinear"), 0, "float32"
    )
    variables, taken = task.initial_variables(jax.random.key(0)), []
    for step in (0, 2):
        task.follow(begun := task.begin_round(variables, step))
        taken.append(begun["proxies"]["of_crop"] >= 0)
        assert taken[-1][task.sample(step)["rows"]].all() and 0.1 < taken[-1].mean() < 0.6
    assert (taken[0] != taken[1]).mean() > 0.1


def test_the_contrastive_loss_is_its_equation():
    rng = np.random.default_rng(0)
    logits, compared = rng.normal(size=(4, 9)).astype("f4"), np.arange(9) < 7
    positive = (rng.random((4, 9)) < 0.3) & compared | np.eye(4, 9, dtype=bool)
    logits[:, 7:] = 1e4  # Padding that leaked in would swamp the rest.
    expected = [
        np.mean([-np.log(np.exp(row[p]) / np.exp(row[:7]).sum()) for p in np.flatnonzero(own)])
        for row, own in zip(logits, positive)
    ]
    np.testing.assert_allclose(losses.contrastive(logits, positive, compared), expected, rtol=1e-5)


def test_a_persons_images_come_from_as_many_cameras_as_can_be():
    person, camera = np.repeat([0, 1], 20), np.array([0] * 17 + [1, 2, 3] + [0] * 18 + [1, 1])
    sampler = AcrossCameras(person, camera, 2, 4, 0)
    for step in range(20):
        rows = np.sort(sampler(step)["rows"])
        assert camera[rows].tolist() == [0, 1, 2, 3, 0, 0, 1, 1] and len(set(rows)) == 8
