import csv
import datetime
import functools
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracles
import pytest
from conftest import QUICK, cli, feature_arrays, python, refusal, results_of
from PIL import Image

from reid_jax import Crops, FeatureSet, Gallery, Run, Search, UserError
from reid_jax.data import images
from reid_jax.retrieval.gru import Gru


@pytest.fixture(scope="module")
def features():
    return FeatureSet.from_arrays(feature_arrays(people=60))


def rows(search, camera=None, top=25):
    return [hit.row for hit in search.rank(camera, top)]


def test_confirm_reject_and_undo_rank_as_a_plain_mean_would(features):
    crops, query = features["gallery"], features["query"].features[:1]

    def expected(views, among):
        distances = oracles.distances(np.mean(views, axis=0)[None], crops.features)[0]
        return [row for row in np.argsort(distances) if among[row]][:25]

    search, kept = Search(Gallery(crops), query, "mean"), np.ones(len(crops), bool)
    before = rows(search)
    assert before == expected(query, kept)
    search.confirm(before[3])
    search.reject(before[0])
    kept[[before[3], before[0]]] = False
    views = [query[0], crops.features[before[3]]]
    assert rows(search, "2") == expected(views, kept & (crops.camera == "2"))
    search.mark_absent("2")
    assert rows(search) == expected(views, kept & (crops.camera != "2"))
    assert [search.undo().kind for _ in range(3)] == ["absent", "reject", "confirm"]
    assert rows(search) == before


def test_misuse_is_explained(features):
    gallery = Gallery(features["gallery"])
    untimed = Gallery(Crops(gallery.crops.features, gallery.crops.camera))
    search = Search(gallery, features["query"][:1])
    search.confirm(0)
    for mistake, message in [
        (lambda: search.confirm(0), "already"),
        (lambda: search.reject(-1), "no crop -1"),
        (lambda: search.rank("attic"), "Unknown camera"),
        (lambda: Search(gallery, np.ones(3)), r"\[views, 16\]"),
        (lambda: Search(gallery, np.ones(16), "gru"), "Unknown method"),
        (lambda: Search(untimed, np.ones(16), "adaptive_time"), "times"),
        (Search(gallery, np.ones(16)).undo, "nothing to undo"),
    ]:
        with pytest.raises(UserError, match=message):
            mistake()


def test_the_index_finds_nearly_what_exact_search_does(monkeypatch):
    monkeypatch.setattr("reid_jax.retrieval.rankers.CANDIDATES", 600)
    features = FeatureSet.from_arrays(feature_arrays(people=40, cameras=2, crops=150, noise=0.4))
    exact, indexed = (Gallery(features["gallery"], exact=flag) for flag in (True, False))
    overlaps = [
        len({*rows(Search(exact, query, "mean"))} & {*rows(Search(indexed, query, "mean"))})
        for query in features["query"].features[:20]
    ]
    assert np.mean(overlaps) > 24
    assert len(Search(indexed, features["query"][:1], "mean").rank("0", 10**6)) == len(
        exact.rows_in("0")
    )


def test_eight_searches_at_once_equal_each_alone(run):
    model = Run.load(run)
    queries = model.features()["query"]

    def follow(gallery, index):
        search = Search(gallery, queries[index : index + 1], ("gru", "adaptive")[index % 2])
        for camera in gallery.cameras:
            search.confirm(search.rank(camera)[0].row)
        return search.rank()

    shared, own = model.gallery(), model.gallery()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(follow, [shared] * 8, range(8))) == [follow(own, i) for i in range(8)]


def test_the_simulated_operator_equals_a_plain_loop(tmp_path):
    arrays = feature_arrays(people=40, noise=1.5)
    np.savez(tmp_path / "f.npz", **arrays, train_held_out=arrays["train_person"] < 20)
    flags = ["run", "operator_loop:features", f"--config.data.features={tmp_path}/f.npz"]
    flags += ["--config.eval.methods=single,last_view,mean", "--workdir", tmp_path]
    cli(*flags)
    results = results_of(tmp_path, "operator_loop")
    fuses = {
        "single": lambda v: v[0],
        "last_view": lambda v: v[-1],
        "mean": lambda v: np.mean(v, 0),
    }
    for row in results["summary"]:
        wrong = []
        for feature, person, home in zip(
            *(arrays[f"query_{c}"] for c in ("features", "person", "camera"))
        ):
            views = [feature]
            for camera in sorted(
                set(arrays["gallery_camera"][arrays["gallery_person"] == person]) - {home}
            ):
                crops, people = (
                    arrays[f"gallery_{c}"][arrays["gallery_camera"] == camera]
                    for c in ("features", "person")
                )
                order = np.argsort(np.linalg.norm(crops - fuses[row["method"]](views), axis=1))
                wrong.append(list(people[order]).index(person))
                views.append(crops[order[wrong[-1]]])
        expected = [len(wrong), np.mean(wrong), 100 * np.mean(np.equal(wrong, 0))]
        assert [row["queries"], row["wrong_crops"], row["rank1"]] == pytest.approx(
            expected, abs=1e-3
        )
    misses = [row["misses"] for row in results["rows"] if row["protocol"] == "no_match"]
    assert misses and 0 < min(misses) < 100

    cli(
        *flags,
        "--config.operator.wrong_clicks=1",
        "--config.operator.pages=1",
        "--config.operator.visit_empty",
    )
    careful, careless = results["summary"][-1], results_of(tmp_path, "operator_loop")["summary"][-1]
    assert careless["queries"] > careful["queries"] and careless["rank1"] < careful["rank1"]
    assert careless["wrong_crops"] <= 25
    rows = results_of(tmp_path, "operator_loop")["rows"]
    assert 0 < np.mean([row["false_matches"] for row in rows if "false_matches" in row]) < 40


def test_one_crop_gives_one_vector_by_every_route(run, people, tmp_path):
    model = Run.load(run)
    gallery = model.features()["gallery"]
    path, vector = people / gallery.path[-1], gallery.features[-1]
    others = [people / other for other in gallery.path[:16]]
    (tmp_path / "crops/door").mkdir(parents=True)
    shutil.copy(path, tmp_path / "crops/door")
    cli("embed", tmp_path / "crops", "--model", run, "--out", tmp_path / "one.npz")
    cli("export", run, "--out", tmp_path / "export")
    np.save(tmp_path / "crop.npy", images.pixels(Image.open(path), (64, 32)))
    code = """
import sys, jax, numpy as np
embed = jax.export.deserialize(bytearray(open("export/embed.jaxexport", "rb").read())).call
np.save("out.npy", [embed(np.stack([np.load("crop.npy")] * n))[-1] for n in (1, 2, 14)])
assert "reid_jax" not in sys.modules
"""
    python(code, cwd=tmp_path)
    routes = [
        *model.embed([path, str(path), Image.open(path), np.asarray(Image.open(path))]),
        model.embed([*others, path])[-1],
        FeatureSet.load(tmp_path / "one.npz")["gallery"].features[0],
        Run.load(tmp_path / "export").embed([path])[0],
        *np.load(tmp_path / "out.npy"),
    ]
    np.testing.assert_allclose(routes, [vector] * len(routes), atol=1e-4)
    with pytest.raises(UserError, match="uint8 RGB"):
        model.embed([np.zeros((8, 4, 3))])


def test_search_prints_a_table_json_csv_and_a_strip(run, people, tmp_path, capsys):
    paths = Run.load(run).features()["gallery"].path
    (tmp_path / "crops/=gate").mkdir(parents=True)
    for path in paths[:30]:
        shutil.copy(people / path, tmp_path / "crops/=gate" / path.replace("/", "-"))
    cli("embed", tmp_path / "crops", "--model", run, "--out", tmp_path / "f.npz")
    flags = [
        "search",
        people / paths[0],
        "--model",
        run,
        "--gallery",
        tmp_path / "f.npz",
        "--method",
        "mean",
    ]
    capsys.readouterr()
    cli(*flags, "--format", "json", "--strip", tmp_path / "strip.png")
    answer = json.loads(capsys.readouterr().out)
    assert answer["match"] is None and answer["hits"][0]["path"] == "=gate/" + paths[0].replace(
        "/", "-"
    )
    assert answer["hits"][0]["distance"] < 1e-3 and Image.open(tmp_path / "strip.png").width > 700
    cli(*flags, "--format", "csv", "--top", "3")
    assert [row["camera"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [
        "'=gate"
    ] * 3
    Image.new("RGB", (64, 128), "magenta").save(tmp_path / "nobody.png")
    cli(
        "search",
        tmp_path / "nobody.png",
        tmp_path / "nobody.png",
        "--model",
        run,
        "--method",
        "mean",
    )
    assert "No match" in capsys.readouterr().out


def test_as_gallery_makes_every_crop_searchable(run, people, tmp_path):
    cli("embed", people, "--model", run, "--out", tmp_path / "f.npz", "--as-gallery")
    assert list(FeatureSet.load(tmp_path / "f.npz").splits) == ["gallery"]


@pytest.mark.parametrize("verb", [["search", "crop.jpg"], ["serve"]])
def test_another_models_features_are_refused(run, feature_file, verb):
    assert "was not made by the model" in refusal(*verb, "--model", run, "--gallery", feature_file)


def test_a_gallery_without_labels_or_strangers_gives_plain_hits():
    (hit,) = Search(Gallery(Crops(np.ones((1, 3)), np.array(["door"]))), np.ones(3)).rank()
    assert (hit.person, hit.camera, hit.path, hit.match) == (None, "door", None, None)


@pytest.mark.parametrize("method", ["mean", "max_prob", "adaptive"])
def test_a_search_keeps_to_its_times_and_cameras(features, method):
    crops, query = features["gallery"], features["query"][:1]
    gallery = Gallery(crops)
    inside = (crops.time >= 1000) & (crops.time < 3000) & (crops.camera != "1")
    everything = rows(Search(gallery, query, method), top=len(crops))
    search = Search(gallery, query, method, after=1000, before="3000", exclude_cameras=["1"])
    assert rows(search, top=len(crops)) == [row for row in everything if inside[row]]
    assert all(hit.time == crops.time[hit.row] for hit in search.rank())
    assert Search(gallery, query, method, after=1e6).rank() == []


def test_a_typed_time_is_utc_unless_it_has_a_zone():
    noon = 1_706_702_400  # 2024-01-31 12:00 UTC.
    gallery = Gallery(Crops(np.eye(3), np.full(3, "door"), time=noon + np.array([-1800, 0, 1800])))
    for time in (
        "2024-01-31 12:00",
        "2024-01-31T13:00+01:00",
        noon,
        datetime.datetime(2024, 1, 31, 12),
    ):
        assert rows(Search(gallery, np.ones(3), before=time)) == [0]
    with pytest.raises(UserError, match="ISO 8601"):
        Search(gallery, np.ones(3), after="01/02/2024")


def test_a_querys_camera_and_time_act_as_those_of_its_crops(features):
    gallery, query = Gallery(features["gallery"], train=features["train"]), features["query"][:1]
    known = {"query_camera": query.camera[0], "query_time": query.time[0]}
    told = Search(gallery, query.features, "adaptive_time", **known)
    assert told.rank() == Search(gallery, query, "adaptive_time").rank() and not told.notes()
    assert told.rank() != Search(gallery, query.features, "adaptive_time").rank()
    assert "no use" in Search(gallery, query.features, "adaptive", **known).notes()[0]
    assert "its camera" in Search(gallery, query.features, "adaptive_time", query_time=5).notes()[0]


def test_crops_from_python_are_converted_or_refused_as_from_a_file():
    vectors = (17 * np.random.default_rng(0).normal(size=(200, 256))).astype(np.float16)
    cameras = np.arange(200) % 3
    gallery = Gallery(Crops(vectors, cameras))
    for method in ("", "mean", "unit_mean"):
        assert [rows(Search(gallery, v, method), top=1)[0] for v in vectors[:20]] == list(range(20))
    assert gallery.cameras == ["0", "1", "2"]
    with pytest.raises(UserError, match="`camera` has 199 entries"):
        Gallery(Crops(vectors, cameras[1:]))
    vectors[3, 0] = np.nan
    with pytest.raises(UserError, match="NaN or infinity in rows 3"):
        Gallery(Crops(vectors, cameras))


def test_a_refinement_too_costly_to_throw_away_is_not_the_default():
    assert (
        Gallery(Crops(np.ones((96_651, 96), "f4"), np.zeros(96_651, int))).default_method
        == "unit_mean"
    )


def test_a_gru_keeps_few_copies_of_the_gallery(run, monkeypatch):
    monkeypatch.setattr("reid_jax.matching.fusions.KEPT_BYTES", 0)
    monkeypatch.setattr(Gru, "method", functools.partialmethod(Gru.method, repeat=True))
    model = Run.load(run)
    gallery, views = model.gallery(), model.features()["query"].features
    lists = {k: rows(Search(gallery, views[:k], "gru")) for k in (64, *range(1, 13), 64)}
    assert len(gallery.rankers.ranker("gru")._fusion._galleries) == 8
    assert all(rows(Search(model.gallery(), views[:k], "gru")) == lists[k] for k in (3, 12, 64))


def test_two_galleries_at_once_are_refused():
    assert "twice" in refusal("search", "a.jpg", "--gallery", "a.npz", "--gallery", "b.npz")


def test_a_crop_whose_file_has_changed_is_left_out(run, people, tmp_path):
    crops = shutil.copytree(people / "gate", tmp_path / "crops/gate")
    cli("embed", crops.parent, "--model", run, "--out", tmp_path / "f.npz")
    model, query = Run.load(run), min((people / "gate").iterdir())

    def found():
        return [hit.path for hit in model.search([query], model.gallery(tmp_path / "f.npz")).rank()]

    before = found()
    (crops.parent / before[0]).unlink()
    shutil.copy(crops.parent / before[9], crops.parent / before[1])
    assert found()[:23] == before[2:]
    shutil.rmtree(crops)  # With no pictures at all, the vectors can still be searched.
    assert found() == before


def test_a_strip_follows_data_that_has_moved(run, people, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    moved = shutil.move(workdir / people.name, tmp_path / "moved")
    cli(
        "run",
        "cmc:demo",
        *QUICK,
        f"--config.data.root={moved}",
        "--workdir",
        workdir,
        "--eval_only",
    )
    assert Run.load(workdir).gallery().pictures.folder.root == str(moved)
    cli(
        "search",
        min((people / "gate").iterdir()),
        "--model",
        workdir,
        "--strip",
        tmp_path / "s.png",
    )
    assert Image.open(tmp_path / "s.png").width > 700
