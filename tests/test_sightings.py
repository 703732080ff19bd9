"""Wherever crops have tracks, a search ranks, fuses and decides whole tracks."""

import dataclasses
import sqlite3

import numpy as np
import pytest
from conftest import feature_arrays
from consoles import act, client_of, exported, look, start

from reid_jax import Crops, FeatureSet, Gallery, Search, StoredGallery, UserError
from reid_jax.retrieval.site import open_site
from reid_jax.retrieval.store import catalogue, index


def tracked(**options):
    """A person's three crops in a camera are a track, whose name every camera uses."""
    arrays = feature_arrays(crops=3, **options)
    return arrays | {"gallery_track": arrays["gallery_person"]}


def means(crops):
    """Return each track's rows, and the gallery that has a crop for each."""
    rows = {}
    for row, (camera, track) in enumerate(zip(crops.camera, crops.track)):
        rows.setdefault((camera, track or row), []).append(row)
    rows = list(rows.values())
    features = [crops.features[own].mean(0) for own in rows]
    time = [(crops.time[own].min() + crops.time[own].max()) / 2 for own in rows]
    return rows, Crops(np.array(features), crops.camera[[own[0] for own in rows]], time=time)


@pytest.mark.parametrize("method", ["mean", "max", "adaptive", "adaptive_time"])
def test_a_search_of_tracks_is_a_search_of_their_means(method):
    features = FeatureSet.from_arrays(tracked())
    crops = features["gallery"][np.random.default_rng(0).permutation(len(features["gallery"]))]
    crops = dataclasses.replace(crops, track=np.where(np.arange(len(crops)) % 9, crops.track, ""))
    rows, plain = means(crops)
    ours, theirs = (Search(Gallery(c), features["query"][:1], method) for c in (crops, plain))
    for decide in (Search.confirm, Search.reject, Search.confirm):
        hits, expected = ours.rank(top=20), theirs.rank(top=20)
        for hit, other in zip(hits, expected, strict=True):
            own = rows[other.row]
            assert hit.row in own and hit.distance == pytest.approx(other.distance, abs=1e-4)
            assert (hit.first, hit.last) == (crops.time[own].min(), crops.time[own].max())
        decide(ours, rows[expected[0].row][-1])
        decide(theirs, expected[0].row)
        with pytest.raises(UserError, match="already"):
            ours.confirm(rows[expected[0].row][0])


def test_a_track_is_one_view_and_is_in_a_window_that_it_overlaps():
    crops = Crops(np.eye(80), ["a"] * 80, time=np.arange(80.0), track=[0] * 70 + [1] * 10)
    search = Search(Gallery(crops), crops[:70], "mean", after=30.2, before=30.4)
    assert len(search.views) == 1
    assert [(hit.track, round(hit.distance, 2)) for hit in search.rank()] == [("0", 0)]


def test_a_stored_gallery_keeps_sources_apart_and_follows_a_track_that_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "ALWAYS_REFIT", 0)
    arrays, site = tracked(people=60), StoredGallery(tmp_path / "site")

    def add(name, rows):
        np.savez(
            tmp_path / name, **{k: v[rows] if "gallery" in k else v for k, v in arrays.items()}
        )
        site.add(tmp_path / name)
        return site.open()

    count = len(arrays["gallery_track"])
    assert len(add("a.npz", slice(1, -31)).pooled) == count // 3 - 10
    gallery = add("b.npz", slice(-31, None))  # Its first crop ends a track of the other file.
    assert len(gallery.pooled) == count // 3 + 1 and index.latest(site.folder).fitted < count - 1
    for row in np.flatnonzero(gallery.origins.source == str(tmp_path / "b.npz")):
        own = gallery.views([row])
        assert (
            gallery.tracks.of_crop[row]
            in gallery.tracks.of_crop[Search(gallery, own).ranked(own.camera[0], 2).rows]
        )
    gallery = add("a.npz", slice(-31))
    assert len(gallery.pooled) == count // 3 + 1 and index.latest(site.folder).fitted == count


def test_the_console_confirms_a_track_once(run, people, tmp_path):
    rows = [f"{p},{p.parent.name},{p.stem[:-2]}" for p in sorted(people.glob("*/walker_00*"))]
    (tmp_path / "crops.csv").write_text("\n".join(["path,camera,track", *rows]))
    site = StoredGallery(tmp_path / "site")
    site.add(tmp_path / "crops.csv", model=run)
    client = client_of(open_site(None, site.folder))
    state = look(client, start(client), camera="hall")
    before = state["hits"]
    assert len(before) == len({row for row in (r.split(",", 1)[1] for r in rows) if "hall" in row})
    state = act(client, state, "confirm", id=before[0]["id"])
    after = {hit["track"] for hit in look(client, state, camera="hall")["hits"]}
    assert after == {hit["track"] for hit in before[1:]}
    tracks = [row["track"] for row in exported(client, 1)]
    assert tracks == [site.open().crops.track[0], before[0]["track"]]


def test_a_catalogue_of_version_1_opens(tmp_path):
    with sqlite3.connect(tmp_path / catalogue.NAME) as database:
        database.executescript(catalogue.VERSION_1)
        crop = "1, 'v1', 'door', 5, '', '', '', 'a.npz', 'gallery', '', 0, 0"
        database.execute(f"INSERT INTO crops VALUES ({crop})")
        database.execute("INSERT INTO vectors VALUES (1, ?)", [np.ones(4, "<f4").tobytes()])
        database.execute("INSERT INTO facts VALUES ('width', '4')")
    (hit,) = Search(StoredGallery(tmp_path).open(), np.ones(4)).rank()
    assert (hit.id, hit.first, hit.source, hit.box) == ("v1", 5, "a.npz", None)
