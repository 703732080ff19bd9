import contextlib
import csv
import io
import os
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from conftest import cli, refusal
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from reid_jax import Run, Search, UserError
from reid_jax.console.access import Access
from reid_jax.console.server import create_app
from reid_jax.console.service import ConsoleService
from reid_jax.console.study import study_sections
from reid_jax.retrieval.log import Log
from reid_jax.retrieval.site import open_site

TOKEN = "a-token-long-enough"


@pytest.fixture(scope="module")
def model(run):
    return Run.load(run)


@pytest.fixture
def client_of(run, tmp_path):
    def make(access=None, host="localhost", **options):
        service = ConsoleService(open_site(run, None), str(tmp_path / "log.sqlite"), **options)
        client = TestClient(create_app(service, access or Access()), f"http://{host}")
        client.service = service
        return client

    return make


def act(client, state, kind, **fields):
    reply = client.post(f"/api/searches/{state['id']}/events", json={"kind": kind, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_an_upload_ranks_as_the_same_crop_does_in_the_api(client_of, model, people):
    client, query = client_of(), model.features()["query"][:1]
    state = client.post("/api/uploads", content=(people / query.path[0]).read_bytes()).json()
    stored = np.frombuffer(client.service.log.search(state["id"])["features"], "<f4")
    np.testing.assert_allclose(stored, query.features[0], atol=1e-4)
    search = Search(model.gallery(), query.features)
    search.confirm(state["hits"][1]["row"])
    state = act(client, state, "confirm", row=state["hits"][1]["row"], rank=2)
    state = act(client, state, "look", camera="yard", page=2)
    assert [hit["row"] for hit in state["hits"]] == [
        hit.row for hit in search.rank("yard", 50)[25:]
    ]


def test_a_bad_action_is_refused_and_not_logged(client_of):
    client = client_of()
    client.post("/api/searches", json={"row": 0})
    for event in (
        {"kind": "undo"},
        {"kind": "confirm", "row": 10**6},
        {"kind": "confirm"},
        {"kind": "absent", "camera": "attic"},
        {"kind": "look", "camera": "attic"},
        {"kind": "method", "method": "guess"},
    ):
        assert client.post("/api/searches/1/events", json=event).status_code == 400
    assert client.service.log.events(1) == []
    assert "not an image" in client.post("/api/uploads", content=b"text").json()["detail"]


def test_other_sites_paths_and_large_uploads_are_refused(client_of):
    client = client_of()
    assert client.get("/pictures/gallery/0").headers["content-type"] == "image/jpeg"
    for path in (
        "/pictures/gallery/-1",
        "/pictures/train/0",
        "/pictures/gallery/..%2Frecords.csv",
        "/docs",
    ):
        assert 400 <= client.get(path).status_code < 500
    assert client.get("/api/overview", headers={"Host": "other.example"}).status_code == 403
    elsewhere = {"Origin": "http://other.example"}
    assert client.post("/api/searches", json={"row": 0}, headers=elsewhere).status_code == 403
    assert client.post("/api/uploads", content=bytes(11 << 20)).status_code == 413
    assert client.post("/api/uploads", content=iter([b"x"])).status_code == 411


def test_any_address_but_loopback_needs_a_token(client_of, run):
    assert "needs a token" in refusal("serve", "--model", run, "--host", "0.0.0.0")
    client = client_of(Access("0.0.0.0", TOKEN, ("desk.example",)), "desk.example")
    for path in ("/", "/api/overview", "/pictures/gallery/0", "/?token=wrong"):
        assert client.get(path).status_code == 401
    assert client.get("/", params={"token": TOKEN}).url.query == b""
    assert client.get("/api/overview").status_code == 200


def test_a_study_alternates_blindly_and_reports_by_step(client_of, monkeypatch):
    client, now = client_of(study=True), [0.0]
    monkeypatch.setattr("reid_jax.retrieval.log.time", type("Clock", (), {"time": lambda: now[0]}))
    for seconds, rank in ((2, 1), (8, 5)):
        state = client.post("/api/searches", json={"row": 0}).json()
        assert state["method"] is None and state["hits"][0]["person"] is None
        now[0] += seconds
        act(client, state, "confirm", row=state["hits"][rank - 1]["row"], rank=rank)
    assert [row["method"] for row in client.service.log.studied()] == ["adaptive_time", "single"]
    _, ratio, lengths = study_sections(client.service.log)
    assert ratio.lines[""].y == [0.25]
    assert [line.y for line in lengths.lines.values()] == [[1], [5]]
    assert "image/svg+xml" in client.get("/study").text


def test_a_log_of_a_later_release_is_refused(tmp_path):
    path = str(tmp_path / "log.sqlite")
    Log(path)
    sqlite3.connect(path).execute("PRAGMA user_version = 9")
    with pytest.raises(UserError, match="format version 9"):
        Log(path)


def test_searches_carry_on_when_a_feature_file_gains_a_crop(run, people, tmp_path):
    crops = shutil.copytree(people / "hall", tmp_path / "crops/hall")

    def embed_and_serve():
        cli("embed", crops.parent, "--model", run, "--out", tmp_path / "g.npz")
        service = ConsoleService(open_site(run, tmp_path / "g.npz"))
        return TestClient(create_app(service, Access()), "http://localhost")

    client = embed_and_serve()
    state = client.post("/api/searches", json={"row": 5}).json()
    first, second, third = state["hits"][:3]
    act(client, state, "confirm", id=first["id"])
    act(client, state, "reject", id=second["id"])
    export = client.get("/api/searches/1/export").text
    shutil.copy(min((people / "gate").iterdir()), crops / "000_first.jpg")
    client = embed_and_serve()
    assert client.get("/api/searches/1/export").text == export and first["path"] in export
    assert (
        client.post("/api/searches", json={"row": 5, "version": state["version"]}).status_code
        == 400
    )
    state = act(client, state, "confirm", row=third["row"], id=third["id"])  # From a stale page.
    assert [view["row"] for view in state["views"]] == [None, first["row"] + 1, third["row"] + 1]


@contextlib.contextmanager
def serving(run, gallery):
    verb = ["serve", "--model", run, "--gallery", gallery, "--port", "0"]
    program = [sys.executable, "-c", "from reid_jax.commands import main; main()"]
    with subprocess.Popen([*program, *verb], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture
def page():
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not browser and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        expect.set_options(timeout=30_000)
        yield page


def test_an_operator_follows_a_person_in_a_real_browser(run, model, page, tmp_path):
    arrays = dict(np.load(model.stages["features"]))
    name = "<img src=x onerror=alert(1)>"
    for key in ("query_camera", "gallery_camera"):
        arrays[key] = np.where(arrays[key] == "yard", name, arrays[key])
    np.savez(tmp_path / "gallery.npz", **arrays)
    faults, requests = [], []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda request: requests.append(request.url))

    def press(key):
        page.keyboard.press(key)
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")

    def listed():
        return [card.get_attribute("title") for card in page.locator("#hits .card").all()]

    with serving(run, tmp_path / "gallery.npz") as address:
        page.goto(address)
        expect(page.locator("#queries .pick").first).to_be_focused()
        press("Enter")
        expect(page.locator("#cameras [aria-current=true]")).to_contain_text(name)
        press("]")
        before = listed()
        assert len(before) == 25
        press("[")
        press("ArrowRight")
        confirmed = listed()[1]
        press("Enter")
        expect(page.locator("#views figure")).to_have_count(1)
        press("[")
        assert "gate/" in listed()[0] and listed() != before
        press("u")
        expect(page.locator("#views figure")).to_have_count(0)
        press("]")
        assert listed() == before

        press("[")
        page.get_by_label("Confirm rank 2", exact=True).click()
        expect(page.locator("#timeline li")).to_have_count(2)
        press("x")
        press("n")
        with page.expect_download() as download:
            page.keyboard.press("e")
        rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
        assert [row["decision"] for row in rows] == ["query", "confirm", "reject", "absent"]
        assert (f"{rows[1]['person']}\n{rows[1]['path']}", rows[1]["rank"]) == (confirmed, "2")
        last = listed()
        assert all(url.startswith(address) for url in requests)

    with serving(run, tmp_path / "gallery.npz") as address:
        page.goto(address)
        page.get_by_label("Resume search 1").click()
        expect(page.locator("#views figure")).to_have_count(1)
        assert listed() == last
    assert faults == []
