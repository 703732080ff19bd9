"""The console's searches, through the routes that its page uses."""

import dataclasses
import gc
import os
import shutil
import sqlite3
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from anyio.from_thread import start_blocking_portal
from conftest import cli
from consoles import (
    act,
    body,
    client_of,
    decide,
    described,
    exported,
    look,
    send,
    start,
    upload_to,
)

from reid_jax import FeatureSet, Run, Search, StoredGallery, UserError
from reid_jax.console.watcher import Watcher
from reid_jax.data.pedestrians import CAMERAS
from reid_jax.retrieval import log as logs
from reid_jax.retrieval.log import Log
from reid_jax.retrieval.site import open_site


@pytest.fixture(scope="module")
def site(run):
    return open_site(run, None)


@pytest.fixture
def client(site, tmp_path):
    return client_of(site, tmp_path / "log.sqlite")


def ids(state):
    return [hit["id"] for hit in state["hits"]]


def decisions(client, number=1):
    return [(row["decision"], row["camera"]) for row in exported(client, number)[1:]]


def test_an_upload_ranks_as_the_same_crop_does_in_python(client, site, people):
    query = site.queries[:1]
    state = upload_to(client, (people / query.path[0]).read_bytes())
    stored = np.frombuffer(client.service.log.search(state["id"])["features"], "<f4")
    np.testing.assert_allclose(stored, query.features[0], atol=1e-4)
    search = Search(site.gallery, query.features)
    search.confirm(site.gallery.row_of(ids(state)[1]))
    state = decide(client, state, "confirm", 2)
    assert ids(look(client, state, camera="yard", page=2)) == [
        hit.id for hit in search.rank("yard", 50)[25:]
    ]
    assert ids(look(client, state, everywhere=True)) == [hit.id for hit in search.rank()]


def test_an_uploads_time_is_of_the_gallerys_kind(client, site, people):
    crop = {"image": (people / site.queries.path[0]).read_bytes()}
    reply = client.post("/api/uploads", files=crop, data={"time": "2024-01-31 14:05"})
    assert "cannot be compared with the gallery's times" in reply.json()["detail"]
    route = upload_to(client, crop["image"], time="14:05")["route"]
    assert route[0]["first"] == 845


def test_a_time_window_narrows_the_lists_and_the_picker(client, site):
    time = site.gallery.crops.time
    after, before = np.quantile(time, [0.3, 0.4])
    state = look(client, start(client), everywhere=True, after=str(after), before=str(before))
    pages = [
        described(client, 1, **state["place"] | {"page": n + 1}) for n in range(state["pages"])
    ]
    inside = site.gallery.ids[(after <= time) & (time < before)]
    assert sorted(id for page in pages for id in ids(page)) == sorted(inside) != []
    cards = body(client.get(f"/api/queries?camera=hall&after={after}"))["cards"]
    expected = site.queries.time[(site.queries.camera == "hall") & (site.queries.time >= after)]
    assert [card["first"] for card in cards] == sorted(expected) != []
    assert "Write it like" in client.get("/api/queries?after=2024-01-31").json()["detail"]


def test_the_route_is_in_time_order_with_its_gaps(client):
    state = decide(client, start(client), "confirm", 7)
    route = decide(client, state, "confirm", 9)["route"]
    times = [stop["first"] for stop in route]
    assert times == sorted(times) and [stop["is_query"] for stop in route].count(True) == 1
    assert [stop["gap"] for stop in route[1:]] == list(np.diff(times))


def test_a_bad_action_is_refused_and_not_logged(client):
    state = start(client)
    for kind, fields, cause in (
        ("undo", {}, "nothing to undo"),
        ("confirm", {"id": "nothing"}, "removed or replaced"),
        ("confirm", {}, "removed or replaced"),
        ("confirm", {"id": ids(state)[0], "place": {"after": "noon"}}, "'noon'"),
        ("absent", {"place": {"camera": "attic"}}, "Unknown camera"),
        ("method", {"method": "os:getcwd"}, "Unknown method"),
        ("guess", {}, "kind: Input should be"),
    ):
        reply = send(client, state, kind, **fields)
        assert 400 <= reply.status_code < 500 and cause in reply.json()["detail"]
    json = {
        "content": '{"kind": "reject", "rank": NaN}',
        "headers": {"Content-Type": "application/json"},
    }
    assert client.post("/api/searches/1/events", **json).json()["detail"].startswith("rank: ")
    assert client.service.log.events(1) == []
    reply = client.post("/api/uploads", files={"image": ("notes.txt", b"text")})
    assert "notes.txt is not an image" in reply.json()["detail"]


def test_a_camera_has_one_state(client):
    state = start(client)
    camera, hits = state["place"]["camera"], state["hits"]
    state = act(client, state, "absent")
    assert send(client, state, "absent", place={"camera": camera}).status_code == 400
    assert decisions(client) == [("absent", camera)]
    state = act(client, state, "confirm", id=hits[0]["id"])
    assert send(client, state, "absent", place={"camera": camera}).status_code == 400
    assert decisions(client) == [("confirm", camera)] and state["status"][camera] == "seen"
    assert act(client, state, "undo")["status"][camera] == "absent"


def test_a_request_that_is_sent_again_takes_effect_once(client):
    state = start(client, key="first")
    assert start(client, key="first") == state
    state = decide(client, decide(client, state, "confirm"), "confirm")
    # One event loop, as in the server. The test client would give each request its own.
    with start_blocking_portal() as client.portal, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: act(client, state, "undo", key="same"), range(4)))
        assert replies == [replies[0]] * 4 and len(decisions(client)) == 1
        assert send(client, state, "undo").status_code == 409 and len(decisions(client)) == 1


def test_a_search_is_changed_by_its_owner_alone(client):
    first = decide(client, start(client, operator="desk"), "confirm", operator="desk")
    assert "belongs to desk" in send(client, first, "undo", operator="gate").json()["detail"]
    logged = len(client.service.log.events(1))
    assert act(client, first, "look", operator="gate")["hits"] == first["hits"]
    assert len(client.service.log.events(1)) == logged
    assert act(client, first, "take", operator="gate")["owner"] == "gate"
    assert send(client, first, "undo", operator="desk").status_code == 409
    assert body(client.get("/api/status?search=1"))["revision"] != first["revision"]


def test_every_search_can_be_found_and_erased(client, tmp_path):
    states = [start(client, row, operator="desk" if row else "gate") for row in range(30)]
    act(client, states[2], "name", name="Grüner Mantel 100%", operator="desk")

    def found(**params):
        return [each["id"] for each in body(client.get("/api/searches", params=params))["searches"]]

    assert found() + found(page=2) == list(range(30, 0, -1))
    assert found(text="GRÜNER") == found(text="%") == [3] and found(text="gate") == [1]
    assert found(text="17") == [17]
    traces = b"Mantel", client.get("/api/searches/3/picture").content[-300:]
    assert all(trace in (tmp_path / "log.sqlite").read_bytes() for trace in traces)
    for number in (3, 3, 30):
        body(client.delete(f"/api/searches/{number}?at={states[number - 1]['at']}"))
    assert not any(trace in (tmp_path / "log.sqlite").read_bytes() for trace in traces)
    assert "erased" in client.get("/api/searches/30/export").json()["detail"]
    assert start(client)["id"] == 31 and found(text="3") == []


def test_deleting_the_log_erases_the_searches_of_a_running_console(client, tmp_path):
    old = start(client)
    os.remove(tmp_path / "log.sqlite")
    assert "log.sqlite. Was that file deleted?" in send(client, old, "absent").json()["detail"]
    assert start(client, 5)["id"] == old["id"]
    assert send(client, old, "absent").status_code == 409  # It is another search now.
    assert client.delete(f"/api/searches/1?at={old['at']}").status_code == 409
    assert (tmp_path / "log.sqlite").stat().st_mode & 0o777 == 0o600


def test_a_log_that_cannot_grow_says_so_and_can_still_be_read_and_erased(client):
    state = decide(client, start(client), "confirm")
    with client.service.log.writing() as database:
        database.execute("PRAGMA max_page_count = 1")
    reply = client.post("/api/searches", json={"id": str(client.service.snapshot.query_ids[1])})
    assert "disk is full" in reply.json()["detail"] and "log.sqlite" in reply.json()["detail"]
    assert all(look(client, state, camera="hall")["hits"] for _ in range(60))
    assert len(decisions(client)) == 1
    body(client.delete(f"/api/searches/1?at={state['at']}"))


def test_a_log_of_a_later_release_is_refused(tmp_path):
    path = str(tmp_path / "log.sqlite")
    Log(path)
    sqlite3.connect(path).execute("PRAGMA user_version = 9")
    with pytest.raises(UserError, match="format version 9"):
        Log(path)


def test_a_log_of_version_2_opens(tmp_path):
    with sqlite3.connect(tmp_path / "log") as database:
        database.executescript(";".join([*logs.VERSION_2, "PRAGMA user_version = 2"]))
        search = "7, 0, 'mean', 0, x'', x'', 'door', NULL, NULL, NULL, NULL, ''"
        database.execute(f"INSERT INTO searches VALUES ({search})")
    assert Log(str(tmp_path / "log")).search(7)["camera"] == "door"


def test_the_csv_is_safe_and_the_json_exact(run, people, tmp_path):
    for name, camera in (("=lobby", "hall"), ("-1 parking", "gate")):
        shutil.copytree(people / camera, tmp_path / "crops" / name)
    cli("embed", tmp_path / "crops", "--model", run, "--out", tmp_path / "g.npz")
    min(tmp_path.glob("crops/-1 parking/*")).unlink()  # The first image: the console still starts.
    client = client_of(open_site(run, tmp_path / "g.npz"))
    cards = body(client.get("/api/queries"))["cards"]
    assert client.service.snapshot.query_ids[0] not in [card["id"] for card in cards]
    decide(client, start(client, 1), "confirm")
    assert [row["camera"] for row in exported(client, 1)] == ["'-1 parking", "'=lobby"]
    exact = body(client.get("/api/searches/1/export?format=json"))["decisions"]
    assert [(tmp_path / "crops" / row["path"]).exists() for row in exact] == [True, True]


def watched(model, gallery):
    watcher = Watcher(gallery, lambda: open_site(model, gallery))
    client = client_of(watcher.open_site())
    return client, lambda: watcher.catch_up(client.service)


def test_searches_carry_on_when_a_feature_file_gains_a_crop(run, people, tmp_path):
    crops = shutil.copytree(people / "hall", tmp_path / "crops/hall")
    cli("embed", crops.parent, "--model", run, "--out", tmp_path / "g.npz")
    client, catch_up = watched(run, tmp_path / "g.npz")
    state = start(client, 5)
    first, _, third = state["hits"][:3]
    state = decide(client, decide(client, state, "reject", 2), "confirm")
    before = exported(client, 1)
    shutil.copy(min((people / "gate").iterdir()), crops / "000_first.jpg")
    cli("embed", crops.parent, "--model", run, "--out", tmp_path / "g.npz")
    catch_up()
    assert body(client.get("/api/queries"))["cards"][0]["id"] not in (first["id"], third["id"])
    assert body(client.get("/api/health"))["crops"] == len(os.listdir(crops))
    assert exported(client, 1) == before and before[2]["path"] == first["path"]
    route = act(client, state, "confirm", id=third["id"])["route"]  # From the old list.
    assert [stop["id"] for stop in route[1:]] == [first["id"], third["id"]]


@pytest.mark.parametrize("erased", [["hall"], CAMERAS])
def test_erased_vectors_are_let_go_at_once(run, tmp_path, erased):
    (stored := StoredGallery(tmp_path / "site")).add(Run.load(run).stages["features"], model=run)
    client, catch_up = watched(None, stored.folder)
    assert client.service.snapshot.gallery.thresholds()
    decide(client, start(client), "confirm")
    vectors = weakref.ref(client.service.snapshot.gallery.crops.features)
    gc.disable()  # A full collection may be hours away.
    try:
        stored.remove(camera=erased)
        catch_up()
        assert vectors() is None
    finally:
        gc.enable()


def test_a_replaced_feature_files_vectors_are_let_go_at_once(run, tmp_path):
    served = shutil.copy(Run.load(run).stages["features"], tmp_path / "g.npz")
    client, catch_up = watched(run, served)
    decide(client, start(client), "confirm")
    vectors = weakref.ref(client.service.snapshot.gallery.crops.features)
    whole = FeatureSet.load(served)
    dataclasses.replace(whole, splits={"gallery": whole["gallery"][:40]}).save(served)
    gc.disable()
    try:
        catch_up()
        assert vectors() is None
    finally:
        gc.enable()


def test_missing_pictures_are_counted_and_come_back(run, people, tmp_path):
    crops = shutil.copytree(people / "hall", tmp_path / "crops/hall")
    cli("embed", crops.parent, "--model", run, "--out", tmp_path / "g.npz")
    client, catch_up = watched(run, tmp_path / "g.npz")
    before, count = start(client), len(os.listdir(crops))
    away = crops.rename(tmp_path / "away")
    during = described(client, 1)
    assert (before["missing"], during["missing"], during["hits"]) == (0, count - 1, [])
    away.rename(crops)
    catch_up()
    after = described(client, 1)
    assert (after["missing"], after["hits"]) == (0, before["hits"])
    assert body(client.get("/api/status"))["version"] != during["version"]  # So pages redraw.


def test_searches_carry_on_as_a_gallery_folder_grows_shrinks_and_empties(run, people, tmp_path):
    stored = StoredGallery(tmp_path / "site")
    for camera in ("gate", "hall"):
        shutil.copytree(people / camera, tmp_path / camera / camera)
    stored.add(tmp_path / "gate", model=run)
    client, catch_up = watched(None, stored.folder)
    state = decide(client, start(client), "confirm")
    catch_up()
    assert described(client, 1)["version"] == state["version"]  # Nothing had changed.
    stored.add(tmp_path / "hall")
    catch_up()
    state = described(client, 1)
    assert state["place"]["camera"] == "hall" and len(state["route"]) == 2
    stored.remove(id=(gone := ids(state)[0]))
    assert gone not in ids(described(client, 1))  # Even before it has caught up.
    assert client.get(f"/api/crops/{gone}/picture").status_code == 404
    assert send(client, state, "confirm", id=gone).status_code == 404
    stored.remove(camera=["gate", "hall"])
    catch_up()
    health = body(client.get("/api/health"))
    assert "no crops" in health["problem"] and health["crops"] == 0
    assert "no crops" in client.get("/api/queries").json()["detail"]
    stored.add(tmp_path / "hall")
    catch_up()
    assert body(client.get("/api/health"))["status"] == "ok"
