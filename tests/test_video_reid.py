"""MARS's layout, scoring by tracks, and training on them."""

import csv
import dataclasses
import re
from collections import Counter, defaultdict

import flax.linen as nn
import jax
import numpy as np
import oracles
import pytest
from conftest import cli, feature_arrays, refusal, results_of, rows_by_key
from PIL import Image
from scipy.io import savemat

from reid_jax import files, score
from reid_jax.data.feeds import Source
from reid_jax.data.layouts import load_dataset, table
from reid_jax.data.records import Record, Records, split_by_person
from reid_jax.data.samplers import AcrossTracks
from reid_jax.errors import UserError
from reid_jax.experiments.config import recipe_config
from reid_jax.experiments.pipeline import NotTrained, Pipeline
from reid_jax.features import FeatureSet
from reid_jax.matching.clips import Frames
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.settings import build, dotted, nested
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.validation import Validation

# Each track's person and camera. Person 2's only match is the other query, and 8 has none.
TRAIN = [(person, camera) for person in range(1, 17, 2) for camera in (1, 1, 2, 3)]
TEST = [(-1, 1), (-1, 2), (0, 1), (0, 1), (0, 3), (2, 1), (2, 2)]
TEST += [(4, 1), (4, 1), (4, 2), (4, 3), (6, 2), (6, 3), (6, 3), (8, 1)]
QUERIES = [6, 7, 8, 10, 12, 14, 15]  # Rows of TEST, from 1.


def write_mars(root, images=False):
    """Return the test's table and the paths of its frames."""
    rng = np.random.default_rng(0)
    (root / "info").mkdir()
    for side, tracks in (("train", TRAIN), ("test", TEST)):
        rows, paths = [], []
        for number, (person, camera) in enumerate(tracks):
            size, folder = rng.integers(1, 6), "00-1" if person < 0 else f"{person:04}"
            rows.append([len(paths) + 1, len(paths) + size, person, camera])
            start = f"bbox_{side}/{folder}/{folder}C{camera}T{number:04}"
            paths += [f"{start}F{frame + 1:03}.jpg" for frame in range(size)]
        names = "".join(f"{path.split('/')[-1]}\r\n" for path in paths)
        (root / f"info/{side}_name.txt").write_bytes(names.encode())
        savemat(root / f"info/tracks_{side}_info.mat", {f"track_{side}_info": rows})
        for path in paths if images else ():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            colours = rng.integers(255, size=(4, 2, 3), dtype=np.uint8)
            Image.fromarray(colours).resize((8, 16)).save(root / path)
    savemat(root / "info/query_IDX.mat", {"query_IDX": QUERIES})
    return rows, paths


@pytest.fixture(scope="module")
def mars(tmp_path_factory):
    root = tmp_path_factory.mktemp("mars")
    return root, *write_mars(root, images=True)


def spaced(frames, most):
    count = min(most or len(frames), len(frames))
    return [frames[int((part + 0.5) * len(frames) / count)] for part in range(count)]


def official(rows, paths, feature_of, most=0):
    """MARS's protocol: every test track is gallery, and junk is passed over."""
    tracks = [spaced(paths[first - 1 : last], most) for first, last, *_ in rows]
    person, camera = np.array(rows)[:, 2:].T
    means = np.array([np.mean([feature_of[path] for path in each], 0, float) for each in tracks])
    if np.allclose([np.linalg.norm(each) for each in feature_of.values()], 1, atol=1e-3):
        means /= np.linalg.norm(means, axis=1, keepdims=True)
    figures = []
    for query in np.array(QUERIES) - 1:
        kept = (person != -1) & ~((person == person[query]) & (camera == camera[query]))
        if (right := person[kept] == person[query]).any():
            figures.append(oracles.probe_metrics("single", means[[query]], means[kept], right))
    return pytest.approx(np.mean(figures, axis=0), abs=1e-3)


def metrics(row):
    return [row[name] for name in oracles.METRICS]


def test_mars_is_scored_by_its_own_protocol(mars):
    root, rows, paths = mars
    dataset = load_dataset(root)
    feature_of = dict(zip(paths, np.random.default_rng(0).normal(size=(len(paths), 4))))
    arrays = {}
    for split in ("query", "gallery"):
        records = dataset.split(split).records
        crops = records.crops(np.array([feature_of[path] for path in records.path]))
        arrays |= {f"{split}_{name}": column for name, column in crops.columns().items()}
    results = score(arrays, ["cmc"], ["single"])
    assert metrics(results["rows"][0]) == official(rows, paths, feature_of)
    assert (results["rows"][0]["queries"], results["meta"]["skipped_queries"]) == (6, 1)
    assert not any("outside the layout" in note for note in dataset.notes)


def test_inspect_counts_tracks(mars, capsys):
    cli("inspect", mars[0])
    shown = capsys.readouterr().out
    for split, tracks, people in (("train", 32, 8), ("query", 7, 4), ("gallery", 13, 4)):
        assert re.search(rf"{split} +\d+ +{tracks} +{people} +3", shown)
    assert "yes: 6 queries of up to 1 view(s); 1 have no match" in shown


def test_mars_has_each_image_once_without_its_split(mars):
    dataset = load_dataset(mars[0])
    assert sorted(dataset.as_gallery().records.path) == sorted(set(dataset.records.path))
    people = dataset.records.path[dataset.identified()]
    assert sorted(dataset.split_anew(0).records.path) == sorted(set(people))


def changed(rows, row, column, value):
    rows = np.array(rows)
    rows[row, column] = value
    return {"track_test_info": rows}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("query_IDX.mat", None, "lacks"),
        ("query_IDX.mat", lambda rows: {"query_IDX": [6, 99]}, "row(s) 99 "),
        ("query_IDX.mat", lambda rows: {"query_IDX": [1, 3, 6]}, "row(s) 1, 3 "),
        ("query_IDX.mat", lambda rows: {"query_IDX": [6, 6]}, "more than once"),
        ("tracks_test_info.mat", "cut off", "cannot be read"),
        ("tracks_test_info.mat", lambda rows: {"track_train_info": rows}, "no `track_test_info`"),
        ("tracks_test_info.mat", lambda rows: {"track_test_info": [1, 2, 3]}, "in 4 columns"),
        ("tracks_test_info.mat", lambda rows: changed(rows, 3, 0, 1), "row 4: frames 1 to"),
        ("tracks_test_info.mat", lambda rows: changed(rows, 5, 3, 6), "person 2 in camera 6"),
        ("test_name.txt", "0002C1T0001F001.jpg", "names 1."),
        ("test_name.txt", "<html>", "line 1 is not a name"),
    ],
)
def test_broken_tables_are_refused(tmp_path, name, content, cause):
    rows, _ = write_mars(tmp_path)
    (path := tmp_path / "info" / name).unlink()
    if isinstance(content, str):
        path.write_text(content)
    elif content:
        savemat(path, content(rows))
    message = refusal("inspect", tmp_path, "--labels-only")
    assert name in message and cause in message and "Copy the `info` folder again" in message


def as_frames(arrays):
    """Return each row as a track of 1 to 7 noisy frames, with tracks and times out of order."""
    rng, frames = np.random.default_rng(1), {}
    for split in ("train", "query", "gallery"):
        seen, names = Counter(), []
        for key in zip(arrays[f"{split}_person"], arrays[f"{split}_camera"]):
            seen[key] += 1
            names.append(f"{split}{seen[key]}")  # Other people and cameras have the same names.
        rows = rng.permutation(np.repeat(np.arange(len(names)), rng.integers(1, 8, len(names))))
        frames |= {key: column[rows] for key, column in arrays.items() if key.startswith(split)}
        frames[f"{split}_track"] = np.array(names)[rows]
        frames[f"{split}_time"] += rng.random(len(rows))
        frames[f"{split}_features"] += rng.normal(size=frames[f"{split}_features"].shape)
    return frames


def by_plain_loop(frames, most=0):
    arrays = defaultdict(list)
    for split in ("train", "query", "gallery"):
        tracks, time = defaultdict(list), frames[f"{split}_time"]
        labels = zip(*(frames[f"{split}_{name}"] for name in ("person", "camera", "track")))
        for row, key in enumerate(labels):
            tracks[key].append(row)
        for (person, camera, _), rows in tracks.items():
            rows = spaced(sorted(rows, key=time.__getitem__), most)
            arrays[f"{split}_features"].append(frames[f"{split}_features"][rows].mean(0, float))
            arrays[f"{split}_person"].append(person)
            arrays[f"{split}_camera"].append(camera)
    return {key: np.array(values) for key, values in arrays.items()}


@pytest.fixture(scope="module")
def frames():
    return as_frames(feature_arrays(people=12, cameras=3, noise=1.2))


@pytest.mark.parametrize("protocol", ["cmc", "fsp", "vsp"])
@pytest.mark.parametrize("most", [0, 3])
def test_scoring_by_tracks_equals_a_plain_loop(frames, protocol, most):
    tracks = by_plain_loop(frames, most)
    results = score(frames, [protocol], ["mean"], frames_per_track=most)
    expected = oracles.rows(tracks, protocol, "mean")
    assert {row["k"] for row in results["rows"]} == set(expected)
    for row in results["rows"]:
        queries, figures = expected[row["k"]]
        assert (row["queries"], metrics(row)) == (queries, pytest.approx(figures, abs=1e-3))
    assert f"{len(tracks['gallery_person'])} gallery tracks of" in results["meta"]["notes"][0]


@pytest.mark.parametrize(
    "options",
    [
        {"protocols": ["single_shot"]},
        {"protocols": ["cmc"], "rerank": True},
        {"protocols": ["cmc"], "normalize": True},
        {"protocols": ["vsp"], "more_views": True},
        {"protocols": ["cmc"], "methods": ["adaptive_local"]},
    ],
    ids=str,
)
def test_the_other_ways_to_score_see_only_the_means(frames, options):
    asked = frames["query_camera"] != 1  # So that there are more views to take.
    frames = {k: v[asked] if k.startswith("query") else v for k, v in frames.items()}
    options = {"methods": ["mean"]} | options
    ours, plain = (score(each, **options)["rows"] for each in (frames, by_plain_loop(frames)))
    np.testing.assert_allclose(list(map(metrics, ours)), list(map(metrics, plain)), atol=1e-3)


def test_crops_can_be_scored_instead_and_unused_columns_are_named(frames, tmp_path):
    np.savez(tmp_path / "frames.npz", **frames)
    cli("score", tmp_path / "frames.npz", "--by-crop", "--json", tmp_path / "results.json")
    results = results_of(tmp_path, "")
    untracked = {key: column for key, column in frames.items() if not key.endswith("track")}
    assert results["rows"] == score(untracked)["rows"]
    assert re.findall("`(.*?)` column", " ".join(results["meta"]["notes"])) == ["track", "time"]
    assert "column" not in str(score(frames, ["cmc"], ["adaptive_time"])["meta"]["notes"])
    with pytest.raises(UserError, match="has no tracks"):
        score(untracked, frames_per_track=2)


@pytest.mark.parametrize("tracks", [True, False])
def test_a_track_on_both_sides_is_noted(frames, tracks):
    def notes(arrays, **rules):
        return str(score(arrays, ["cmc"], ["single"], tracks=tracks, **rules)["meta"]["notes"])

    own = (frames["query_person"] == frames["query_person"][0]) & (
        frames["query_camera"] == frames["query_camera"][0]
    )
    leaky = frames | {"query_track": np.where(own, "gallery1", frames["query_track"])}
    assert "in both" not in notes(frames, exclude_same_camera=False)
    assert re.search("1 track.* in both .* inflates", notes(leaky, exclude_same_camera=False))
    assert "in both" in notes(leaky) and "inflates" not in notes(leaky)


def tracked_records(cameras):
    return Records.of(
        Record(f"{person}/{camera}/{track}/{frame}", str(person), str(camera), track=str(track))
        for person in range(8)
        for camera in range(cameras)
        for track in range(1 + person % 2)
        for frame in range(3)
    )


@pytest.mark.parametrize("cameras", [1, 2, 3])
def test_a_drawn_split_keeps_tracks_whole(cameras):
    records = tracked_records(cameras)
    split = split_by_person(records, seed=0, test_people=6)
    sides = defaultdict(set)
    for row in split.rows():
        sides[row.person, row.camera, row.track].add(row.split)
    assert set(map(frozenset, sides.values())) == {
        frozenset([name]) for name in ("train", "query", "gallery")
    }
    order = np.random.default_rng(0).permutation(len(records))
    assert (split_by_person(records[order], 0, 6).split == split.split[order]).all()


def pipeline_of(root, workdir, experiment="cmc", **changes):
    config = recipe_config(experiment, "demo")
    values = dotted(config) | {"data.root": str(root), "backbone.stored_size": (16, 8)} | changes
    return Pipeline(build(type(config), nested(values)), files.absolute(workdir), eval_only=True)


def test_the_hierarchical_experiment_sees_no_tracks(tmp_path):
    records = dataclasses.replace(tracked_records(3), mask=np.full(108, "mask.png"))
    table.write(tmp_path / "tracked.csv", records)
    table.write(tmp_path / "plain.csv", dataclasses.replace(records, track=np.full(108, "")))
    tracked, plain = (
        pipeline_of(tmp_path / f"{name}.csv", tmp_path, "hierarchical")
        for name in ("tracked", "plain")
    )
    assert tracked.labels["query"].path.tolist() == plain.labels["query"].path.tolist()
    assert any("not use the `track` column" in note for note in tracked.record.notes)
    (note,) = pipeline_of(tmp_path / "tracked.csv", tmp_path).unused_column_notes()
    assert "`mask` column is not used" in note


def test_the_sampler_draws_tracks_alike_whatever_their_length():
    sizes, owner = np.array([200, 4, 4, 4, 1, 40, 40, 2]), np.array([0, 0, 0, 0, 0, 1, 2, 2])
    track = np.repeat(np.arange(len(sizes)), sizes)
    sampler, drawn = AcrossTracks(owner[track], track, 3, 4, seed=0), Counter()
    for step in range(200):
        rows = sampler(step)["rows"].reshape(3, 4)
        of = {owner[track[each[0]]]: each for each in rows}
        assert all((owner[track[each]] == person).all() for person, each in of.items())
        assert len(set(track[of[0]])) == 4
        assert sorted((of[1] - 213) // 10) == [0, 1, 2, 3]  # A quarter of the one track each.
        assert sorted(track[of[2]]) == [6, 6, 7, 7] and len(set(of[2])) == 4
        drawn.update(track[of[0]].tolist())
    assert all(140 < drawn[each] < 180 for each in range(5))
    again = AcrossTracks(owner[track], track, 3, 4, seed=0)
    assert (again(7)["rows"] == sampler(7)["rows"]).all()


def test_a_clip_spans_one_track_in_order_of_time():
    rng = np.random.default_rng(0)
    track = rng.permutation(np.repeat(np.arange(4), [9, 6, 3, 1]))
    time = rng.permutation(len(track))
    settings = BackboneSettings(
        trunk="tiny", size=(16, 8), people_per_batch=2, sampler="tracks", clip_frames=3
    )
    source = Source.of_array(np.zeros((len(track), 16, 8, 3), np.uint8))
    people, frames = (track // 2).astype(str), Frames.of(track, time)
    task = BackboneTask(settings, source, people, 0, "float32", frames=frames)
    for step in range(10):
        for clip in task.sample(step)["rows"].reshape(8, 3):
            own = sorted(np.flatnonzero(track == track[clip[0]]), key=time.__getitem__)
            thirds = np.array_split(own, 3) if len(own) > 1 else [own] * 3
            assert all(row in third for row, third in zip(clip, thirds))
    assert (task.sample(3)["rows"] == task.sample(3)["rows"]).all()


def test_a_clip_is_the_mean_of_its_frames_before_the_head():
    model = Backbone(Architecture("tiny", "fc512", size=(16, 8), head_width=8))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f4"), model.shapes())
    variables["batch_stats"] = jax.tree.map(np.ones_like, variables["batch_stats"])
    images = rng.random((6, 16, 8, 3), np.float32)
    each, clips = jax.jit(lambda: [model.apply(variables, images, frames=n) for n in (1, 3)])()
    for name in ("pooled", "maps"):
        means = [np.mean(getattr(each, name)[start : start + 3], axis=0) for start in (0, 3)]
        np.testing.assert_allclose(getattr(clips, name), means, rtol=1e-4, atol=1e-5)
    assert clips.feature.shape == (2, 8) and np.ptp(each.pooled, axis=0).any()


def test_a_stage_follows_the_tracks_where_they_decide_it(mars, tmp_path):
    def stage(root=mars[0], **changes):
        changes = {name.replace("__", "."): value for name, value in changes.items()}
        pipeline = pipeline_of(root, tmp_path, **{"backbone.people_per_batch": 2} | changes)
        with pytest.raises(NotTrained) as missing:
            pipeline.backbone  # noqa: B018
        return re.search(r"backbone-\w+", str(missing.value))[0]

    usual, crops = stage(), stage(backbone__sampler="people")
    assert stage(backbone__sampler="tracks") == stage(eval__tracks=False) == usual
    assert len({usual, crops, stage(backbone__clip_frames=2)}) == 3
    best = {"backbone__keep_best": True, "data__validation": 4}
    ways = ({}, {"eval__tracks": False}, {"eval__frames_per_track": 1})
    assert len({stage(**best, **way) for way in ways}) == 3

    records = load_dataset(mars[0]).split_anew(0).rooted()
    for name, track in (("cameras", records.camera), ("none", np.full(len(records), ""))):
        table.write(tmp_path / f"{name}.csv", dataclasses.replace(records, track=track))
    table.write(tmp_path / "own.csv", records)
    assert stage(tmp_path / "cameras.csv") != stage(tmp_path / "own.csv")
    with pytest.raises(UserError, match="clip_frames needs tracks"):
        stage(tmp_path / "none.csv", backbone__clip_frames=2)


def test_validation_is_by_tracks(mars, monkeypatch):
    root, rows, paths = mars
    dataset = load_dataset(root)
    test = dataset[dataset.records.split != "train"]
    feature_of = dict(zip(paths, np.random.default_rng(0).normal(size=(len(paths), 4))))
    features = np.array([feature_of[path] for path in test.records.path], np.float32)
    monkeypatch.setattr("reid_jax.training.validation.Embedder.embed_rows", lambda *_: features)
    sides = (np.flatnonzero(test.records.split == name) for name in ("query", "gallery"))
    architecture = Architecture("tiny", stored_size=(16, 8))
    scores = Validation(test, *sides, "float32", tracks=True).scores(architecture, {})
    expected = dict(zip(oracles.METRICS, official(rows, paths, feature_of).expected))
    assert scores == pytest.approx({name: expected[name] for name in ("mAP", "rank1")})


class Linear(nn.Module):
    """A trunk that is quick to compile."""

    @nn.compact
    def __call__(self, images):
        return nn.Dense(8)(images.reshape(len(images), -1))


def test_a_run_trains_on_clips_and_scores_tracks(mars, tmp_path):
    root, rows, paths = mars
    settings = {"data.root": root, "data.feed": "resident", "eval.frames_per_track": 2}
    backbone = {"trunk": f"{__name__}:Linear", "size": "16,8", "steps": 2, "validations": 0}
    backbone |= {"people_per_batch": 2, "clip_frames": 2, "augment.shift": 0, "augment.colour": 0}
    settings |= {f"backbone.{name}": value for name, value in backbone.items()}
    flags = (f"--config.{name}={value}" for name, value in settings.items())
    cli("run", "cmc:demo", *flags, "--workdir", tmp_path)

    results = results_of(tmp_path, "cmc")
    gallery = FeatureSet.load(next(tmp_path.glob("**/features.npz")))["gallery"]
    assert max(Counter(gallery.track).values()) == 2  # The others were never embedded.
    feature_of = defaultdict(lambda: gallery.features[0], zip(gallery.path, gallery.features))
    row = rows_by_key(results["rows"])["cmc", "single", 1]
    assert metrics(row) == official(rows, paths, feature_of, most=2)
    notes = " ".join(results["meta"]["notes"])
    assert "from 32 tracks" in notes and "clips of 2" in notes and "7 query tracks" in notes
    assert notes.count("Tracks are the unit") == 1 and results["meta"]["by_tracks"]
    with open(tmp_path / "cmc/queries.csv") as file:
        assert [each["track"] for each in csv.DictReader(file)] == [
            f"test_{row}" for row in QUERIES[:-1]
        ]
