import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK, cli, feature_arrays, python, refusal
from consoles import act, client_of, described, exported, start, upload_to

from reid_jax import FeatureSet, Gallery, Run, Search, StoredGallery, UserError
from reid_jax.matching.refinement import Refiner
from reid_jax.retrieval.site import open_site

PROGRAM = [sys.executable, "-c", "from reid_jax.commands import main; main()"]


@pytest.fixture
def days(people, tmp_path):
    """Two CSV files with no `person`, of two cameras on two days, each beside its own pictures."""
    for day, numbers in (("monday", "00"), ("tuesday", "01")):
        rows = ["path,camera,time,track"]
        for camera in ("gate", "hall"):
            (tmp_path / day / camera).mkdir(parents=True)
            for minute, crop in enumerate(sorted(people.glob(f"{camera}/walker_{numbers}*"))):
                shutil.copy(crop, tmp_path / day / camera)
                time = f"2024-01-{1 + (day == 'tuesday'):02} 09:{minute:02}"
                rows.append(f"{camera}/{crop.name},{camera},{time},{camera}-{crop.name[7:10]}")
        (tmp_path / day / "crops.csv").write_text("\n".join(rows))
    return tmp_path / "monday/crops.csv", tmp_path / "tuesday/crops.csv"


@pytest.fixture
def site(run, days, tmp_path):
    cli("gallery", "add", tmp_path / "site", *days, "--model", run)
    return StoredGallery(tmp_path / "site")


def listed(capsys, folder):
    capsys.readouterr()
    cli("gallery", "list", folder)
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def everything_in(*folders):
    return b"".join(
        path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file()
    )


def feature_file(path, arrays, rows=slice(None)):
    np.savez(path, **{k: v[rows] if "gallery" in k else v for k, v in arrays.items()})
    return path


def test_a_gallery_outlasts_its_sources_and_its_run(run, days, people, tmp_path, capsys):
    folder, own_run = tmp_path / "site", shutil.copytree(run, tmp_path / "run")
    cli("gallery", "add", folder, days[0], "--model", own_run)
    shutil.rmtree(own_run)
    monday = listed(capsys, folder)
    moved = shutil.move(days[0].parent, tmp_path / "moved")
    cli("gallery", "add", folder, moved / "crops.csv", moved / "gate", days[1], days[1])
    both = listed(capsys, folder)
    assert both[: len(monday)] == monday and monday[1]["time"] == "2024-01-01T09:01:00Z"
    assert len(both) == len({row["id"] for row in both}) == len(list(tmp_path.glob("*/*/*.jpg")))

    for source in (moved, days[1].parent):
        shutil.rmtree(source)
    folder = shutil.move(folder, tmp_path / "elsewhere")
    flags = [
        "--gallery",
        folder,
        "--method",
        "gru",
        "--format",
        "json",
        "--strip",
        tmp_path / "s.png",
    ]
    cli("search", people / monday[3]["path"], *flags)
    best = json.loads(capsys.readouterr().out)["hits"][0]
    assert (best["track"], best["first"]) == (monday[3]["track"], 1_704_099_780)
    cli(
        "search",
        people / monday[3]["path"],
        "--gallery",
        folder,
        "--after",
        "2024-01-02",
        "--exclude-camera",
        "gate",
    )
    table = capsys.readouterr().out
    assert table.count("2024-01-02T09:") / 2 == table.count("hall/") == 8


def test_it_ranks_and_calibrates_as_the_feature_file_does(run, people, tmp_path):
    model = Run.load(run)
    features, of_file = model.features(), model.gallery()
    for name, source in (("images", people), ("features", model.stages["features"])):
        (added,) = StoredGallery(tmp_path / name).add(source, model=model)
        assert (added.gallery, added.train) == (len(features["gallery"]), len(features["train"]))
        assert "queries" in added.notes[-1]
        stored = model.gallery(tmp_path / name)
        assert set(stored.held_out.person) == set(of_file.held_out.person)
        # A CSV holds nobody out, so it has more training people to give travel times.
        query, method = features["query"][:2], "adaptive" if name == "images" else ""
        own, expected = (Search(each, query, method).rank() for each in (stored, of_file))
        assert [(hit.id, hit.match) for hit in own] == [(hit.id, hit.match) for hit in expected]


def test_a_csv_with_people_and_no_split_is_all_gallery(run, people, tmp_path):
    rows = [f"{path},{path.name[:10]},gate" for path in people.glob("gate/walker_00*")]
    (tmp_path / "crops.csv").write_text("\n".join(["path,person,camera", *rows]))
    (added,) = StoredGallery(tmp_path / "site").add(tmp_path / "crops.csv", model=run)
    assert (added.gallery, added.train) == (len(rows), 0) and "Split" not in str(added.notes)


def test_a_search_rebuilds_nothing_and_a_small_addition_only_links_in(tmp_path, monkeypatch):
    arrays = feature_arrays(people=150, cameras=8, crops=4, noise=0.7)
    arrays["train_held_out"] = arrays["train_person"] < 40
    new = (arrays["gallery_camera"] == 2) & (arrays["gallery_person"] > 5)
    site = StoredGallery(tmp_path / "site")
    site.add(feature_file(tmp_path / "old.npz", arrays, ~new))
    features = FeatureSet.from_arrays(arrays)
    fresh = Gallery(features["gallery"], held_out=features.training(held_out=True))
    fresh.prepare("adaptive_time")
    monkeypatch.setattr(Refiner, "refine", None)
    site.add(feature_file(tmp_path / "all.npz", arrays))
    monkeypatch.setattr("reid_jax.retrieval.thresholds.nearest_crops", None)
    monkeypatch.setattr(Refiner, "extend", None)
    grown = site.open()
    assert sorted(grown.ids) == sorted(fresh.ids) and len(list(site.folder.glob("*index*"))) == 1
    for views in (features["query"][:1], features["query"][5:8]):
        for camera in (None, "2"):
            own, expected = (Search(each, views).rank(camera, 10**4) for each in (grown, fresh))
            distance = {hit.id: hit.distance for hit in expected}
            assert np.mean([abs(hit.distance - distance[hit.id]) for hit in own]) < 0.02
            own, expected = (Search(each, views).threshold(camera) for each in (grown, fresh))
            assert own == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "is_removed"),
    [
        (["--before", "2024-01-02T01:00+01:00"], lambda row: "monday" in row["source"]),
        (["--camera", "hall"], lambda row: row["camera"] == "hall"),
        (["--track", "gate-001", "gate-012"], lambda row: row["track"] in ("gate-001", "gate-012")),
        (
            ["--source", "tuesday/crops.csv", "--camera", "gate"],
            lambda row: "gate/walker_01" in row["path"],
        ),
    ],
)
def test_remove_takes_what_meets_every_condition(site, flags, is_removed, capsys, monkeypatch):
    monkeypatch.chdir(site.folder.parent)
    before = listed(capsys, site.folder)
    cli("gallery", "remove", site.folder, *flags)
    after = listed(capsys, site.folder)
    assert after == [row for row in before if not is_removed(row)] != before
    assert sorted(site.open().ids) == sorted(row["id"] for row in after)


def test_remove_leaves_no_trace_here_or_in_any_log(run, site, days, tmp_path):
    (tmp_path / "logs").mkdir()
    gallery = site.open()
    gallery.prepare("adaptive_local")
    monday, tuesday = (
        int(np.argmax(gallery.crops.time == t)) for t in (1_704_099_600, 1_704_186_000)
    )
    crop, upload = gallery.crops[monday : monday + 1], gallery.picture(monday)
    logs = (None, tmp_path / "logs/log")
    clients = [client_of(open_site(None, site.folder), log) for log in logs]
    for client in clients:
        for query, row in ((monday, tuesday), (tuesday, monday)):
            act(client, start(client, query), "confirm", id=gallery.ids[row])
        upload_to(client, upload)
    traces = [
        upload[-300:],
        crop.features.tobytes(),
        gallery.rankers.ranker("adaptive").refined.vectors[monday].tobytes(),
        clients[0].get("/api/searches/1/picture").content[-300:],
        clients[0].service.log.search(3)["features"],
        crop.path[0].encode(),
        crop.path.tobytes()[: 4 * len(crop.path[0])],
        str(gallery.ids[monday]).encode(),
    ]
    assert all(trace in everything_in(site.folder, tmp_path / "logs") for trace in traces)
    site.remove(source=days[0])
    assert not any(trace in everything_in(site.folder, tmp_path / "logs") for trace in traces)

    never = StoredGallery(tmp_path / "never")
    never.add(days[1], model=run)
    kept, fresh = (each.open().rankers.ranker("adaptive").refined.vectors for each in (site, never))
    np.testing.assert_allclose(kept, fresh, atol=1e-4)
    # A console that was open all along, and a new one, carry on with what is left.
    for client in (clients[0], client_of(open_site(None, site.folder))):
        first, second, third = (described(client, number, camera="gate") for number in (1, 2, 3))
        assert len(first["route"]) == 2 and first["erased"] and first["hits"] and not third["hits"]
        assert len(second["route"]) == 1 and all(
            "walker_01" in hit["path"] for hit in second["hits"]
        )
        assert str(exported(client, 1)).count("walker_01") == 1
        assert "confirm" not in str(exported(client, 2))


def test_another_model_keeps_the_ids_and_the_log(site, run, days, tmp_path):
    client, ids = client_of(open_site(None, site.folder)), site.open().ids.tolist()
    for state in (start(client), upload_to(client, site.open().picture(0))):
        act(client, state, "confirm", id=ids[4])
    cli("run", "cmc", *QUICK, f"--config.backbone.weights={run}", "--workdir", tmp_path / "other")
    assert "gallery embed" in refusal(
        "gallery", "add", site.folder, days[0], "--model", tmp_path / "other"
    )
    cli("gallery", "embed", site.folder, "--model", tmp_path / "other")
    gallery, again = site.open(), client_of(open_site(None, site.folder))
    assert gallery.ids.tolist() == ids and len(list(site.folder.glob("model-*"))) == 1
    expected = Run.load(tmp_path / "other").embed([days[0].parent / gallery.crops.path[0]])
    np.testing.assert_allclose(gallery.crops.features[:1], expected, atol=1e-4)
    with pytest.raises(UserError, match="another model made"):
        site.open(client.service.snapshot.run)
    for number in (1, 2):
        assert exported(again, number) == exported(client, number)
        assert described(again, number, camera="gate")["hits"][0]["distance"] < 0.4


KILLED = """
import os, sys, importlib
from reid_jax.retrieval.store import adding
from reid_jax.commands import main
module, name, calls = sys.argv[1:4]
owner, count = importlib.import_module(module), iter(range(int(calls)))
original, adding.CROPS_PER_COMMIT = getattr(owner, name), 50
def dying(*args, **options):
    return os._exit(9) if next(count, None) is None else original(*args, **options)
setattr(owner, name, dying)
main(sys.argv[4:])
"""
STORE = "reid_jax.retrieval.store."


@pytest.mark.parametrize(
    "moment",
    [(STORE + "catalogue", "_set_facts", 3), ("numpy", "save", 12), ("shutil", "rmtree", 4)],
)
def test_a_killed_add_loses_nothing_and_carries_on(tmp_path, moment):
    arrays, site = feature_arrays(people=40), StoredGallery(tmp_path / "site")
    site.add(feature_file(tmp_path / "old.npz", arrays, slice(30)))
    add = ["gallery", "add", site.folder, feature_file(tmp_path / "all.npz", arrays)]
    assert (
        subprocess.run([sys.executable, "-c", KILLED, *map(str, [*moment, *add])]).returncode == 9
    )
    assert len(site.open().crops) == len(site.list()) > 30
    cli(*add)
    assert len(site.open().crops) == len(arrays["gallery_person"])
    assert len(list(site.folder.glob("*index*"))) == 1


@pytest.mark.parametrize("kilobytes", [300, 1200])
def test_a_full_disk_loses_nothing(tmp_path, kilobytes):
    """The first limit stops the catalogue. Long names, which arrays pad, make the index larger."""
    arrays, site = feature_arrays(people=300), StoredGallery(tmp_path / "site")
    arrays = {key: value for key, value in arrays.items() if "gallery" in key}
    arrays["gallery_path"] = np.array(["x" * 400] + ["x"] * (len(arrays["gallery_person"]) - 1))
    site.add(feature_file(tmp_path / "old.npz", arrays, slice(30)))
    add = ["gallery", "add", site.folder, feature_file(tmp_path / "all.npz", arrays)]
    small_disk = ["bash", "-c", f'ulimit -f {kilobytes} && exec "$@"', "bash"]
    done = subprocess.run([*small_disk, *PROGRAM, *add], capture_output=True, text=True)
    assert "Free some space" in done.stderr and "Traceback" not in done.stderr
    assert len(site.open().crops) == (30 if kilobytes == 300 else len(arrays["gallery_person"]))
    cli(*add)
    assert len(site.list()) == len(arrays["gallery_person"])


def test_adds_at_once_all_land(tmp_path):
    arrays = feature_arrays(people=100)
    parts = [feature_file(tmp_path / f"{n}.npz", arrays, slice(n, None, 3)) for n in range(3)]
    adds = [
        subprocess.Popen([*PROGRAM, "gallery", "add", tmp_path / "site", part]) for part in parts
    ]
    assert [add.wait() for add in adds] == [0] * 3
    assert len(StoredGallery(tmp_path / "site").open().crops) == len(arrays["gallery_person"])


def test_another_users_gallery_is_not_called_missing(tmp_path, monkeypatch):
    def denied(path, **_):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patched:  # Root may read any folder.
        patched.setattr(Path, "stat", denied)
        assert "may not read" in refusal("gallery", "list", tmp_path)


def test_mistakes_are_explained_and_change_nothing(site, days, tmp_path):
    before, foreign = site.list(), feature_file(tmp_path / "f.npz", feature_arrays())
    shutil.copytree(days[0].parent / "gate", tmp_path / "yard")
    (tmp_path / "yard/cut.jpg").write_bytes(site.open().picture(0)[:700])
    for arguments, message in [
        (["remove", site.folder], "Say what to remove"),
        (["remove", site.folder, "--camera", "attic"], "no camera attic"),
        (["remove", site.folder, "--before", "yesterday"], "ISO 8601"),
        (["remove", site.folder, "--before", "20240131"], "seconds or a date"),
        (["add", site.folder, foreign], "another model made"),
        (["add", site.folder, tmp_path / "yard"], "cut.jpg is damaged"),
        (["add", tmp_path / "new", days[0], "--model", "absent"], "absent does not exist"),
        (["add", days[0].parent, foreign], "neither a gallery nor empty"),
        (["list", tmp_path / "new"], "holds no gallery"),
        (["remove", days[0].parent, "--id", "x"], "holds no gallery"),
    ]:
        assert message in refusal("gallery", *arguments)
    assert site.list() == before and not (tmp_path / "new").exists()
    (added,) = site.add(tmp_path / "yard", skip_bad_images=True)
    assert (
        added.gallery == len(list((tmp_path / "yard").iterdir())) - 1 and "1 bad" in added.notes[-1]
    )
    sqlite3.connect(site.catalogue.path).execute("PRAGMA user_version = 9")
    with pytest.raises(UserError, match="format version 9"):
        site.open()


def test_a_date_never_takes_seconds_into_a_recording(tmp_path, capsys):
    site = StoredGallery(tmp_path / "site")
    site.add(feature_file(tmp_path / "f.npz", feature_arrays()))
    assert site.remove(before="2024-01-31") == 0 and "Kept" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot be compared"):
        Search(site.open(), np.ones(16), before="2024-01-31")
    assert site.remove(before=2500) > 0


@pytest.mark.parametrize(
    "pattern", ["gallery/features.npy", "refined-*/vectors.npy", "train/names.txt"]
)
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_index_is_made_again(tmp_path, pattern, spoil):
    site = StoredGallery(tmp_path / "site")
    site.add(feature_file(tmp_path / "f.npz", feature_arrays()))
    before = Search(site.open(), np.ones(16)).rank()
    spoil(*site.folder.glob(f"index-*/{pattern}"))
    assert Search(site.open(), np.ones(16)).rank() == before


def test_a_feature_file_keeps_its_ids_and_columns(run, days, tmp_path):
    cli("embed", days[0], "--model", run, "--out", tmp_path / "f.npz")
    site = StoredGallery(tmp_path / "site")
    site.add(tmp_path / "f.npz")
    shutil.rmtree(days[0].parent)
    assert site.add(tmp_path / "f.npz")[0].gallery == 0
    arrays = {key: value for key, value in feature_arrays().items() if key != "query_time"}
    other = StoredGallery(tmp_path / "other")
    other.add(feature_file(tmp_path / "g.npz", arrays), as_gallery=True)
    assert sum(crop.time is None for crop in other.list()) == len(arrays["query_person"])


def test_removing_a_source_takes_the_crops_that_another_brought_first(site, days):
    count, running = len(site.list()), site.open()
    site.add(days[0].parent / "gate")
    removed = site.remove(source=days[0].parent / "gate")
    assert removed == len(list(days[0].parent.glob("gate/*"))) == count - len(site.list())
    assert len(Search(running, running.crops[:1]).rank(top=count)) == (count - removed) / 3


def test_an_unusable_log_does_not_stop_erasing(site, tmp_path):
    with pytest.raises(UserError):
        site.log(str(site.catalogue.path))
    site.log(str(tmp_path / "log"))
    (tmp_path / "log").write_text("spoiled" * 100)
    with pytest.raises(UserError, match=r"copies may remain in .*/log "):
        site.remove(camera="gate")
    assert {crop.camera for crop in site.list()} == {"hall"}


def test_an_emptied_gallery_says_so_and_fills_again(site, days):
    site.remove(before="2030-01-01")
    with pytest.raises(UserError, match="no crops"):
        site.open()
    (added,) = site.add(days[0])
    assert len(site.open().crops) == added.gallery > 0


def test_listing_and_removing_need_no_jax(site):
    code = "import sys, reid_jax.commands as c; c.main(); print('jax' in sys.modules)"
    for arguments in (["list", site.folder], ["remove", site.folder, "--camera", "hall"]):
        assert python(code, "gallery", *arguments).endswith("False\n")
