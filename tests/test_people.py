import csv
import dataclasses
import io
import json
import tracemalloc

import numpy as np
import oracles
import pytest
from conftest import cli, feature_arrays, refusal
from scipy import sparse

from reid_jax import Crops, FeatureSet, StoredGallery, UserError, find_people
from reid_jax.evaluation.clusters import bcubed
from reid_jax.labels import groups
from reid_jax.matching.linkage import average_linkage
from reid_jax.retrieval.crop_ids import crop_ids
from reid_jax.retrieval.log import Log


def gallery(**options):
    return FeatureSet.from_arrays(feature_arrays(**{"width": 32, "noise": 0.5} | options))[
        "gallery"
    ]


def untimed(crops):
    return dataclasses.replace(crops, time=None)


@pytest.mark.parametrize("seed", range(6))
def test_linkage_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((30, 30)) * (rng.random((30, 30)) < 0.12)
    found = groups(average_linkage(sparse.csr_array(weights), 0.03 * seed))
    assert {frozenset(rows) for rows in found} == oracles.average_linkage(weights, 0.03 * seed)


def test_bcubed_equals_a_plain_loop():
    group, person = np.random.default_rng(0).integers((7, 4), size=(60, 2)).T
    precision, recall = oracles.bcubed(group, person)
    f = 2 / (1 / precision + 1 / recall)
    assert bcubed(group, person.astype(str)) == pytest.approx((precision, recall, f, 7, 4))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(
    ("people", "cameras", "crops"),
    [(60, 1, 1), (80, 2, 1), (60, 2, 2), (40, 5, 4), (4, 2, 4), (12, 1, 12), (20, 2, 60)],
)
def test_it_finds_how_many_people_there_are(people, cameras, crops, timed):
    crops = gallery(people=people, cameras=cameras, crops=crops, seen=1, noise=0.4)
    found = bcubed(find_people(crops if timed else untimed(crops)).person, crops.person)
    assert found.f > 0.95 and found.found == pytest.approx(people, rel=0.1)


def test_labels_file_names_and_the_order_of_rows_change_nothing():
    crops, rng = gallery(people=80, noise=0.9), np.random.default_rng(0)
    track = np.strings.add(crops.person, rng.integers(2, size=len(crops)).astype(str))
    crops = dataclasses.replace(crops, path=np.strings.add(crops.person, ".jpg"), track=track)
    order, renamed = rng.permutation(len(crops)), np.array([name[::-1] for name in track])
    labels = {"person": rng.permutation(crops.person), "path": rng.permutation(crops.path)}
    before = find_people(crops)
    after = find_people(dataclasses.replace(crops, track=renamed, **labels)[order])
    assert (after.person == before.person[order]).all()
    assert (after.confidence == before.confidence[order]).all()
    assert after.travel.journeys() == before.travel.journeys()


def test_times_that_say_something_are_learned_and_help():
    crops = gallery(people=120, noise=1.0)
    with_times, without = find_people(crops), find_people(untimed(crops))
    assert without.travel is None
    assert bcubed(with_times.person, crops.person).f > bcubed(without.person, crops.person).f + 0.05
    for journey in with_times.travel.journeys():
        assert journey.median == pytest.approx(60 * (int(journey.end) - int(journey.start)), abs=4)
    shuffled = dataclasses.replace(crops, time=np.random.default_rng(0).permutation(crops.time))
    assert find_people(shuffled).travel is None


def test_a_track_stays_whole_and_its_name_holds_only_in_its_camera():
    crops = gallery(seen=1)
    here, there = (np.flatnonzero(crops.camera == camera) for camera in "01")
    a, b, c = (rows[crops.person[rows] == p][0] for rows, p in zip((here, here, there), "123"))
    track = np.where(np.isin(np.arange(len(crops)), (a, b, c)), "7", "")
    person = find_people(dataclasses.replace(untimed(crops), track=track)).person
    assert person[a] == person[b] != person[c]


@pytest.mark.parametrize("tracked", [False, True])
def test_twins_in_one_frame_are_two_people(tracked):
    crops = gallery(crops=4, seen=1, noise=0.3)
    own = np.flatnonzero((crops.person == "0") & (crops.camera == "1"))
    crops = dataclasses.replace(crops, track=crops.person if tracked else None)
    twin = crops[own].with_features(crops.features[own] + 0.01)
    twin = dataclasses.replace(twin, track=np.full(4, "twin"), time=twin.time + 0.01 * tracked)
    person = find_people(crops + twin).person
    assert (person[own] != person[-4:]).all()
    assert len(set(find_people(untimed(crops + twin)).person[[*own, -1]])) == 1


def test_the_looks_of_one_person_are_not_surely_several_people():
    crops = gallery(crops=4, seen=1)
    assert find_people(crops).confidence.mean() > 0.8
    assert find_people(crops[crops.person == "0"]).confidence.max() <= 0.5


@pytest.mark.parametrize("people", [5, 40])
@pytest.mark.parametrize("tick", [60, 86_400])
def test_a_slow_clock_splits_nobody(tick, people):
    crops = gallery(people=people, crops=4)
    slow = dataclasses.replace(crops, time=crops.time // tick * tick)
    assert bcubed(find_people(slow).person, crops.person).f > 0.97


def test_frames_with_no_tracks_are_not_left_in_pieces():
    crops = gallery(people=25, noise=0.4)
    frames = untimed(crops[np.arange(len(crops)).repeat(12)])
    noise = 0.05 * np.random.default_rng(0).normal(size=frames.features.shape)
    people = find_people(frames.with_features(frames.features + noise))
    assert bcubed(people.person, frames.person).f > 0.95 and people.shared


def test_known_pairs_overrule_appearance():
    crops = untimed(gallery(noise=0.3))
    (a, b, *_), (c, *_) = (np.flatnonzero(crops.person == person) for person in "01")
    plain = find_people(crops).person
    told = find_people(crops, same=np.array([[a, c]]), different=np.array([[b, a]])).person
    assert plain[a] == plain[b] != plain[c] and told[c] == told[a] != told[b]
    for wrong in ([[0, len(crops)]], [0, 1], [[0.5, 1]], [[-1, 0]]):
        with pytest.raises(UserError, match="`same` must be"):
            find_people(crops, same=np.array(wrong))


@pytest.mark.parametrize("timed", [False, True])
def test_it_tells_whether_the_cameras_share_anybody(timed):
    crops = gallery(people=200, seen=1, noise=0.7)
    crops = crops if timed else untimed(crops)
    apart = crops[crops.person.astype(int) % 4 == crops.camera.astype(int)]
    few, one_camera = crops[crops.person.astype(int) < 3], crops[crops.camera == "0"]
    assert find_people(crops).shared
    assert not any(find_people(each).shared for each in (apart, few, one_camera))


def test_surer_crops_are_more_often_right():
    crops = untimed(gallery(people=200, noise=0.9))
    people = find_people(crops)
    together = (people.person[:, None] == people.person) & ~np.eye(len(crops), dtype=bool)
    joined = together.any(1)
    right = (together & (crops.person[:, None] == crops.person)).sum(1) / together.sum(1).clip(1)
    sure = people.confidence > np.median(people.confidence[joined])
    assert 1 - right[joined & sure].mean() < (1 - right[joined & ~sure].mean()) / 2
    assert people.confidence[joined].mean() == pytest.approx(right[joined].mean(), abs=0.15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("time", [np.nan, 5.0])
@pytest.mark.parametrize("vectors", [np.ones((1, 16)), np.zeros((4, 1)), np.ones((40, 300))])
def test_degenerate_galleries_give_a_person_and_a_confidence(vectors, time):
    rows = np.arange(len(vectors))
    people = find_people(Crops(vectors, rows % 2, time=np.full(len(rows), time)))
    assert len(people.person) == len(rows) and not people.shared
    assert ((people.confidence >= 0) & (people.confidence <= 1)).all()


def test_memory_grows_with_the_crops_and_not_their_square():
    peaks = []
    for people in (500, 2000):
        crops = gallery(people=people, seen=1)
        tracemalloc.start()
        find_people(crops)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < min(5 * peaks[0], len(crops) ** 2)


@pytest.fixture
def site(tmp_path):
    arrays = feature_arrays(width=32, noise=0.3)
    arrays["gallery_track"] = np.strings.add("=", arrays["gallery_person"].astype(str))
    arrays["gallery_time"] += 1.7e9
    np.savez(tmp_path / "site.npz", **{k: v for k, v in arrays.items() if "gallery" in k})
    StoredGallery(tmp_path / "site").add(tmp_path / "site.npz")
    return tmp_path / "site"


def printed(capsys, *args):
    capsys.readouterr()
    cli("gallery", "people", *args)
    return capsys.readouterr().out


def test_a_folder_and_a_feature_file_give_each_persons_sightings_in_time_order(site, capsys):
    text, entries = printed(capsys, site), StoredGallery(site).list()
    assert text == printed(capsys, site.with_suffix(".npz"))
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [entries[int(row["row"])].id for row in rows] == [row["id"] for row in rows]
    truth = [entries[int(row["row"])].person for row in rows]
    assert bcubed([row["person"] for row in rows], truth).f == 1 and len(rows) == len(entries)
    assert rows[0]["time"].startswith("2023-11") and rows[0]["track"].startswith("'=")

    people = json.loads(printed(capsys, site, "--format", "json"))
    times = [[each["time"] for each in person["sightings"]] for person in people]
    assert all(own == sorted(own) for own in times) and times == sorted(times)
    assert [person["sightings"] for person in people] == [
        [sighting._asdict() for sighting in own] for own in StoredGallery(site).people()
    ]
    first = json.loads(printed(capsys, site, "--format", "json", "--tracks"))[0]["sightings"]
    assert [[track["time"], track["until"]] for track in first] == np.reshape(
        times[0], (-1, 2)
    ).tolist()


@pytest.mark.parametrize("stored", [True, False])
def test_the_consoles_decisions_are_known_pairs(site, capsys, stored):
    crops = FeatureSet.load(site.with_suffix(".npz"))["gallery"]
    ids, first = crop_ids(crops), [np.flatnonzero(crops.person == p) for p in "012"]
    query, stranger, undone = (rows[0] for rows in first)
    partner = next(row for row in first[0] if crops.camera[row] != crops.camera[query])
    log = StoredGallery(site).log() if stored else Log(str(site.parent / "console-site.sqlite"))
    columns = {"method": "mean", "study": 0, "features": b"", "picture": b"", "camera": "0"}
    search = log.add_search(crop=ids[query], **columns)
    for kind, id in [
        ("confirm", ids[stranger]),
        ("reject", ids[partner]),
        ("confirm", ids[undone]),
        ("undo", None),
        ("confirm", "one that was removed"),
        ("absent", None),
    ]:
        log.add_event(search, kind=kind, crop=id)
    text = printed(capsys, site if stored else site.with_suffix(".npz"))
    person = {int(row["row"]): row["person"] for row in csv.DictReader(io.StringIO(text))}
    assert person[query] == person[stranger] not in (person[partner], person[undone])
    if stored:
        same, different = StoredGallery(site).known_pairs(crops, ids)
        assert same.tolist() == [[query, stranger]]
        assert sorted(different.tolist()) == sorted([[query, partner], [stranger, partner]])


def test_a_tracks_name_holds_only_in_its_source(site):
    others = feature_arrays(seed=1, width=32, noise=0.3)
    others["gallery_track"] = np.strings.add("=", others["gallery_person"].astype(str))
    others["gallery_person"] += 100
    np.savez(site.parent / "more.npz", **{k: v for k, v in others.items() if "gallery" in k})
    stored = StoredGallery(site)
    stored.add(site.parent / "more.npz")
    truth = [entry.person for entry in stored.list()]
    pairs = [(each.person, truth[each.row]) for own in stored.people() for each in own]
    assert bcubed(*np.transpose(pairs)).precision > 0.95


def test_two_recordings_of_one_person_are_two_tracks(site, capsys):
    later = dict(np.load(site.with_suffix(".npz")))
    later["gallery_features"] += 0.01
    later["gallery_time"] += 86_400
    np.savez(site.parent / "later.npz", **later)
    StoredGallery(site).add(site.parent / "later.npz")
    first = json.loads(printed(capsys, site, "--format", "json", "--tracks"))[0]["sightings"]
    assert len({track["source"] for track in first}) == 2
    assert max(track["until"] - track["time"] for track in first) < 600


def test_a_missing_or_empty_gallery_is_explained(site):
    assert "holds no gallery" in refusal("gallery", "people", site / "nothing")
    StoredGallery(site).remove(camera=list("0123"))
    assert "no searchable crops" in refusal("gallery", "people", site)
