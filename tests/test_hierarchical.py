import dataclasses
import re
from types import SimpleNamespace

import cv2
import jax
import numpy as np
import pytest
from conftest import QUICK, cli, refusal, results_of
from PIL import Image

from reid_jax import files
from reid_jax.data import pedestrians
from reid_jax.data.feeds import Source
from reid_jax.data.layouts import load_dataset
from reid_jax.experiments.config import recipe_config
from reid_jax.experiments.pipeline import Pipeline
from reid_jax.models.siamese import SIZE
from reid_jax.papers.siamese_cascade import box, published
from reid_jax.papers.siamese_cascade.scorer import Siamese
from reid_jax.papers.siamese_cascade.shortlist import Shortlist, elbow_curve, knee
from reid_jax.papers.siamese_cascade.subjects import colour_histograms
from reid_jax.training.fit import NO_SPREAD, Collapsed
from reid_jax.training.siamese import SiameseSettings, SiameseTask
from reid_jax.workdir.model_files import StoredModel

rng = np.random.default_rng(0)
BOX = [*QUICK, "--config.siamese.steps=60", "--config.cascade.searched=2,100"]


def test_histograms_equal_numpys_by_strip_and_channel_under_the_mask():
    pixels = rng.integers(256, size=(2, 12, 5, 3), dtype=np.uint8)
    mask = rng.random((2, 12, 5)) < 0.6
    actual = colour_histograms(pixels, mask).reshape(2, 3, 3, 16)
    for image, strip, channel in np.ndindex(2, 3, 3):
        rows = image, slice(4 * strip, 4 * strip + 4)
        counts = np.histogram(pixels[rows][mask[rows], channel], 16, (0, 256))[0]
        np.testing.assert_allclose(actual[image, strip, channel], counts / counts.sum(), atol=1e-6)


def test_the_knee_is_near_the_true_number_of_clusters():
    points = rng.normal(size=(9, 20)).repeat(20, axis=0) + rng.normal(0, 0.05, (180, 20))
    assert 8 <= knee(*elbow_curve(points)) <= 12


def test_the_recall_curve_equals_each_shortlist():
    gallery = rng.normal(size=(60, 4))
    probes, shortlist = gallery + rng.normal(size=(60, 4)), Shortlist(gallery, 10)
    share, recall = shortlist.recall_curve(probes, [np.array([row]) for row in range(60)])
    for searched in range(1, 11):
        kept = shortlist(probes, searched)
        expected = 100 * kept.mean(), 100 * kept.diagonal().mean()
        assert (share[searched - 1], recall[searched - 1]) == pytest.approx(expected)
    assert Shortlist(np.ones((3, 2)), 100).clusters == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("hierarchical")
    cli("run", "hierarchical", *BOX, "--workdir", workdir)
    return workdir


def test_the_cascade_is_bounded_by_its_shortlist_and_equals_the_box_without_one(trained):
    rows = results_of(trained, "hierarchical")["rows"]
    assert rows[0]["protocol"] == "single_shot" and rows[0]["rank1"] > 25  # Chance is 7.
    alone, *cascades = (row for row in rows if row["protocol"] == "cameras")
    assert {row["method"] for row in cascades} == {"colour_cascade", "feature_cascade"}
    for row in cascades:
        assert row["cmc"][-1] == pytest.approx(row["shortlist_recall"])
        if row["searched"] == 100:
            assert row["cmc"] == alone["cmc"]
    assert min(row["shortlist_recall"] for row in cascades) < 100  # Or nothing was bounded.
    assert {row["searched"] for row in cascades} == {2, 100}
    assert {row["shortlist_recall"] for row in rows if row.get("share") == 100} == {100}
    finding = r'"finding">On \d+ probes .* searches 2 of \d+ clusters, .*colour_cascade'
    assert re.search(finding, (trained / "hierarchical/report.html").read_text())


def test_more_training_data_may_not_repeat_the_test(people, tmp_path):
    flags = [f"--config.siamese.also_train_on={people}", "--config.cascade.backbone="]
    assert "repeats images" in refusal("run", "hierarchical", *BOX, *flags, "--workdir", tmp_path)


def test_a_finished_box_is_not_tested_on_its_own_training_images(trained, people, tmp_path):
    flags = [f"--config.model={trained}", f"--config.data.root={people}", "--config.data.resplit"]
    flags += ["--config.cascade.backbone=", "--workdir", tmp_path]
    assert "of these test images" in refusal("run", "hierarchical", *flags)


def test_the_grid_validates_on_training_people(tmp_path, monkeypatch):
    monkeypatch.setattr("reid_jax.papers.siamese_cascade.box.GRID", [(0.002, 0.01)])
    monkeypatch.setattr("reid_jax.papers.siamese_cascade.box.GRID_SPLITS", 2)
    flags = "cascade.grid cascade.backbone= siamese.steps=5 siamese.people_per_batch=3"
    flags = [f"--config.{each}" for each in (*flags.split(), "data.generated_people=18")]
    cli("run", "hierarchical:demo", *BOX, *flags, "--workdir", tmp_path)
    results = results_of(tmp_path, "hierarchical")
    assert results["meta"]["steps_trained"] == 3 * 5 and results["rows"][-1]["l2"] == 0.01
    assert "Scoring 4 of the training people, not the test." in results["meta"]["notes"]


def test_the_scales_change_neither_the_first_scores_nor_how_a_network_is_stored(people):
    dataset, paper = load_dataset(people), recipe_config("hierarchical", "paper").siamese
    pixels, scores = dataset.pixels(np.arange(2), SIZE), []
    for settings in (paper, dataclasses.replace(paper, initial_scale=1.0, input_scale=1.0)):
        source, is_probe = Source.of_images(dataset, SIZE), np.zeros(len(dataset), bool)
        task = SiameseTask(settings, source, dataset.records, is_probe, 0)
        variables = task.initial_variables(jax.random.key(0))
        scores.append(jax.jit(task.model.apply)(variables, pixels[:1] / 255, pixels[1:] / 255)[0])
        stored = Siamese(StoredModel("siamese", {"mirror": False}, task.trained(variables)))
        scores.append(stored.similarity(*np.split(stored.encode(pixels), 2))[0, 0])
    np.testing.assert_allclose(scores, scores[0], rtol=1e-3)


def test_the_published_rate_collapses_without_the_recipes_scales_and_warm_up(people, tmp_path):
    flags = [f"--config.data.root={people}", "--config.data.feed=resident", "--workdir", tmp_path]
    plain = "initial_scale=1 input_scale=1 schedule=constant people_per_batch=4 steps=300"
    flags += [f"--config.siamese.{each}" for each in plain.split()]
    error = refusal("run", "hierarchical:paper", *flags)
    assert "The siamese has collapsed" in error and "below 0.01" in error


def test_a_network_that_is_all_but_constant_counts_as_collapsed(people):
    dataset, settings = load_dataset(people), SiameseSettings(people_per_batch=3)
    source, is_probe = Source.of_images(dataset, SIZE), np.zeros(len(dataset), bool)
    task = SiameseTask(settings, source, dataset.records, is_probe, 0)
    scores = -0.69 + 3e-4 * rng.normal(size=(3, 3))  # As Adam at 0.01 leaves them on CUHK01.
    task.model = SimpleNamespace(apply=lambda _, x, *y, method: scores if y else x)
    batch = {"items": source.read(np.arange(6))}
    assert task.loss({}, batch, jax.random.key(0), 0)[1][1]["spread"] < NO_SPREAD


def test_the_grid_goes_on_past_a_rate_that_collapses(monkeypatch, people, tmp_path):
    def collapse(fold):
        raise Collapsed

    config = recipe_config("hierarchical", "paper")
    pipeline = Pipeline(config, files.absolute(tmp_path), False).with_data(root=str(people))
    monkeypatch.setattr(box, "box_alone", collapse)
    assert box.grid(pipeline) == []
    assert sum("collapsed" in note for note in pipeline.record.notes) == len(box.GRID)


def test_the_frames_split_and_more_training_data(people, tmp_path):
    flags = [
        "--config.cascade.split=frames",
        "--config.cascade.backbone=",
        "--config.data.similar_clothes",
    ]
    flags += [f"--config.siamese.also_train_on={people}", "--config.siamese.stop_below=100"]
    cli("run", "hierarchical", *BOX, *flags, "--workdir", tmp_path)
    results = results_of(tmp_path, "hierarchical")
    assert results["meta"]["steps_trained"] == 10
    assert {row["method"] for row in results["rows"] if row["protocol"] == "frames"} == {
        "siamese",
        "colour_cascade",
    }


def film(path, looks, side, brightness=1.0):
    """Write a video in which each look walks across its own lane."""
    path.parent.mkdir(exist_ok=True)
    size = (320, 140 * max(len(looks), 1) + 10)
    scene = Image.fromarray(
        rng.integers(85, 105, (6, 8, 3), np.uint8) + np.uint8([0, 45, 50])
    ).resize(size)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, size)
    for step in range(24):
        frame = scene.copy()
        for lane, look in enumerate(looks):
            figure = pedestrians.draw_walker(look, side, np.sin(step))
            frame.paste(figure, (8 + 10 * step, 8 + 140 * lane), figure)
        video.write((np.asarray(frame)[..., ::-1] * brightness).astype(np.uint8))
    video.release()


def test_each_walker_gets_one_track_of_masked_silhouettes(tmp_path):
    look = pedestrians.random_look(np.random.default_rng(3))
    film(tmp_path / "lobby.avi", [look, look], "right")
    cli("extract", tmp_path / "lobby.avi", "--out", tmp_path / "out")
    dataset = load_dataset(tmp_path / "out")
    assert len(set(dataset.records.track)) == 2 and len(dataset) > 40
    pixels, mask = (
        np.asarray(dataset.folder.open(p[5])) for p in (dataset.records.path, dataset.records.mask)
    )
    assert (
        pixels.shape == (156, 60, 3)
        and not pixels[mask == 0].any()
        and 0.2 < (mask > 0).mean() < 0.7
    )
    np.testing.assert_allclose(pixels[55, 32], look.top, atol=25)


def test_walkers_are_named_from_entry_and_exit_videos(trained, tmp_path):
    looks = np.random.default_rng(5)
    names = [f"walker {letter}" for letter in "abcde"]
    for name in names:
        look = pedestrians.random_look(looks)
        film(tmp_path / f"entry/{name}.avi", [look], "right")
        film(tmp_path / f"exit/{name}.avi", [look], "left", brightness=0.92)
    cli("extract", tmp_path / "entry", tmp_path / "exit", "--out", tmp_path / "out")
    flags = [f"--config.model={trained}", f"--config.data.root={tmp_path}/out"]
    cli("run", "hierarchical", *flags, "--workdir", tmp_path / "run")
    answers = results_of(tmp_path / "run", "hierarchical")["answers"]
    assert [answer["probe"] for answer in answers] == names
    assert sum(answer["ranked"][0] == answer["probe"] for answer in answers) >= 4


def test_an_empty_or_broken_video_is_named(tmp_path):
    film(tmp_path / "empty.avi", [], "left")
    (tmp_path / "broken.mp4").write_bytes(b"not video")
    for name, message in (
        ("empty.avi", "No walker was found in"),
        ("broken.mp4", "cannot be decoded"),
    ):
        error = refusal("extract", tmp_path / name, "--out", tmp_path / "out")
        assert name in error and message in error


def test_a_clip_that_gives_nothing_is_named_and_the_rest_is_kept(tmp_path, capsys):
    look = pedestrians.random_look(np.random.default_rng(3))
    film(tmp_path / "door/a.avi", [look, look], "right")
    film(tmp_path / "door/b.avi", [], "right")
    (tmp_path / "door/c.mp4").write_bytes(b"not video")
    (tmp_path / "door/notes.txt").touch()
    cli("extract", tmp_path / "door", "--out", tmp_path / "out")
    assert set(load_dataset(tmp_path / "out").records.track) == {"a.avi"}
    said = capsys.readouterr().out.replace(f"{tmp_path}/door/", "")
    for part in (
        "Took 1 of 3 video(s)",
        "Left out 1 of the 2 tracks in a.avi",
        "No walker was found in b.avi",
        "c.mp4 cannot be decoded",
        "notes.txt",
    ):
        assert part in said


def test_published_figures_stand_only_beside_their_data_set():
    assert not published.beside_published("", {"rank1": 50}, [])
    (table,) = published.beside_published("CUHK03-NP (detected)", {"rank1": 50}, [])
    assert "74.6" in str(table)
