"""Who may use the console, its limits, and its HTTP API for other programs."""

import functools
import io
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from conftest import cli, refusal
from consoles import BEARER, TOKEN, body, client_of, listening
from fastapi.testclient import TestClient
from PIL import Image

from reid_jax import StoredGallery
from reid_jax.console import guard, service
from reid_jax.console.access import Access
from reid_jax.console.api import Answer
from reid_jax.console.server import create_app
from reid_jax.data import images
from reid_jax.errors import UserError
from reid_jax.footage import detectors
from reid_jax.retrieval.site import open_site


@pytest.fixture(scope="module")
def site(run):
    return open_site(run, None)


@pytest.fixture
def client(site, tmp_path):
    return client_of(site, tmp_path / "log.sqlite")


@pytest.fixture
def crops(site, people):
    return [people / path for path in site.queries.path[:2]]


def as_uploads(paths):
    return [("images", (path.name, path.read_bytes())) for path in paths]


def stranger(client, access, host="localhost"):
    return TestClient(create_app(client.service, access), f"http://{host}")


def test_nothing_is_served_without_the_token(client):
    visitor = stranger(client, Access("0.0.0.0", TOKEN, ("desk.example",)), "desk.example")
    for path in ("/main.js", "/api/health", "/openapi.json", "/study", "/api/overview?token=é"):
        assert (
            "Bearer" in (reply := visitor.get(path)).json()["detail"] and reply.status_code == 401
        )
    page = visitor.get("/?token=wrong")
    assert page.status_code == 401 and "<form >" in page.text and "`" not in page.text
    assert visitor.get("/", params={"token": TOKEN}).url.query == b""
    assert visitor.get("/api/overview").status_code == 200 and TOKEN not in str(visitor.cookies)
    assert Access().token != Access().token
    assert "16 characters" in refusal("serve", "--token", "short")


@pytest.mark.parametrize("token", ["a+b/c=d and e&f;g%41", "clé-très-secrète-ici", "合言葉" * 6])
def test_any_token_works_in_an_address_and_as_a_bearer(client, token):
    access = Access(token=token)
    for query in (quote(token, ""), quote(token, "+"), httpx.QueryParams(x=token).__str__()[2:]):
        assert stranger(client, access).get(f"/?token={query}").status_code == 200
    with listening(client.service, token) as address:
        bearer = {"Authorization": f"Bearer {token}".encode()}
        assert httpx.get(f"{address}api/health", headers=bearer).status_code == 200


def test_other_sites_and_paths_are_refused(client):
    for path in ("/api/crops/0/picture", "/api/crops/..%2Frecords.csv/picture", "/docs"):
        assert client.get(path).status_code == 404
    assert client.get("/api/overview", headers={"Host": "other.example"}).status_code == 403
    elsewhere = {"Origin": "http://other.example"}
    assert client.delete("/api/searches/1", headers=elsewhere).status_code == 403


def test_embed_gives_the_models_features(client, site, crops):
    reply = body(client.post("/api/embed", files=as_uploads(crops)))
    np.testing.assert_allclose(reply["features"], site.queries.features[:2], atol=1e-4)
    assert reply["model"] == body(client.get("/api/health"))["model"] != ""
    assert "up to 256" in client.post("/api/embed", files=as_uploads(crops) * 129).json()["detail"]


def test_a_search_equals_the_commands_and_stores_nothing(client, run, crops, tmp_path, capsys):
    before = (tmp_path / "log.sqlite").read_bytes()
    for options in ({}, {"method": "mean", "exclude_camera": "hall", "top": 30}):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        cli("search", *crops, "--model", run, "--format", "json", *flags)
        reply = body(client.post("/api/search", files=as_uploads(crops), data=options))
        assert reply == json.loads(capsys.readouterr().out)
    assert Answer(**reply).model_dump(exclude_unset=True) == reply
    assert (tmp_path / "log.sqlite").read_bytes() == before
    picture = client.get(f"/api/crops/{reply['hits'][0]['id']}/picture").content
    assert Image.open(io.BytesIO(picture)).size == (128, 256)
    for options, cause in (({"camra": "hall"}, "camra"), ({"box": "1,2"}, "is no box")):
        assert cause in client.post("/api/search", files=as_uploads(crops), data=options).text


def test_a_box_cuts_the_person_from_a_photo_whatever_its_name(client, crops):
    crop, photo = Image.open(crops[0]), Image.new("RGB", (640, 480))
    photo.paste(crop, (300, 200))
    upload = {"images": ("named-like-a-video.mp4", images.encode(photo, "PNG"))}
    box = {"box": f"300,200,{crop.width},{crop.height}"}
    cut = body(client.post("/api/search", files=upload, data=box))
    assert cut == body(client.post("/api/search", files=as_uploads(crops[:1])))


def test_the_description_has_each_public_route_and_no_other(client):
    described = body(client.get("/openapi.json"))
    own = "health", "overview", "embed", "search", "crops/{id}/picture", "searches/{number}/export"
    assert set(described["paths"]) == {f"/api/{path}" for path in own}
    for path in ("/api/embed", "/api/search"):
        route = described["paths"][path]["post"]
        assert (
            list(route["requestBody"]["content"]) == ["multipart/form-data"] and route["security"]
        )


def test_size_is_limited_with_a_length_or_without(client, crops, monkeypatch):
    form = client.build_request("POST", "/api/embed", files=as_uploads(crops))
    data, kind = form.read(), {"Content-Type": form.headers["content-type"]}
    assert client.post("/api/embed", content=iter([data]), headers=kind).status_code == 200
    monkeypatch.setattr(guard, "MAX_UPLOAD_BYTES", len(data) - 1)
    for content in (data, iter([data])):
        assert client.post("/api/embed", content=content, headers=kind).status_code == 413
    assert client.post("/api/searches", json={"id": "x" * 70_000}).status_code == 413


def test_uploads_are_decoded_in_turn_and_hold_up_no_click(client, crops, monkeypatch):
    routes = ["search", "embed", "uploads", "scenes/people", "scenes/picture"] * 2
    monkeypatch.setattr(guard, "MAX_UPLOADS", len(routes) - 1)
    decode, proceed, threads = images.decode, threading.Event(), set()

    def slowly(*args):
        threads.add(threading.get_ident())
        assert proceed.wait(30)
        return decode(*args)

    monkeypatch.setattr(images, "decode", slowly)
    with listening(client.service) as address, ThreadPoolExecutor(len(routes)) as pool:
        statuses = []

        def post(route):
            upload = {"images" if route in ("search", "embed") else "image": crops[0].read_bytes()}
            reply = httpx.post(f"{address}api/{route}", files=upload, headers=BEARER, timeout=30)
            statuses.append(reply.status_code)
            if reply.status_code == 429:
                statuses.append(httpx.get(f"{address}api/queries", headers=BEARER).status_code)
                proceed.set()

        list(pool.map(post, routes))
    assert statuses == [429, *[200] * len(routes)] and len(threads) == 1


def test_a_detector_that_failed_to_load_is_tried_again_only_later(client, monkeypatch):
    tries = []

    def offline(*_):
        tries.append(1)
        raise UserError("No network.")

    def problem():
        photo = images.encode(Image.new("RGB", (800, 600)))
        return body(client.post("/api/scenes/people", files={"image": photo}))["problem"]

    monkeypatch.setattr(detectors, "load", offline)
    with monkeypatch.context() as emptied:  # That is no fault of the detector's.
        emptied.setattr(client.service, "loaded", None)
        emptied.setattr(client.service, "problem", "No crops.")
        assert [problem(), len(tries)] == ["No crops.", 0]
    said = "No network. The next try is in 10 minute(s)."
    assert [problem(), problem(), len(tries)] == [said, said, 1]
    monkeypatch.setattr(service, "monotonic", lambda: time.monotonic() + service.RETRY_SECONDS)
    assert [problem(), len(tries)] == [said, 2]


def test_slow_clicks_do_not_keep_the_turn(client, monkeypatch):
    entered, proceed, describe = threading.Semaphore(0), threading.Event(), client.service.describe

    def slowly(number):
        if number <= 8:
            entered.release()
            assert proceed.wait(60)
        return describe(number)

    monkeypatch.setattr(client.service, "describe", slowly)
    request = {"json": {"id": client.service.snapshot.query_ids.item(0)}, "headers": BEARER}
    with listening(client.service) as address, ThreadPoolExecutor(8) as pool:
        click = functools.partial(httpx.post, f"{address}api/searches", **request, timeout=60)
        slow = [pool.submit(click) for _ in range(8)]
        assert all(entered.acquire(timeout=30) for _ in slow)
        assert click(timeout=20).json()["id"] == 9
        proceed.set()
        assert {each.result().json()["id"] for each in slow} == set(range(1, 9))


def test_serve_is_private_and_follows_its_gallery(run, people, tmp_path):
    stored = StoredGallery(tmp_path / "site")
    stored.add(people / "gate", model=run)
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "$1"\n')
    browser.chmod(0o700)
    program = [sys.executable, "-c", "from reid_jax.commands import main; main()"]
    verb = ["serve", "--gallery", stored.folder, "--port", "0", "--open"]
    options = {
        "env": os.environ | {"BROWSER": str(browser)},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*program, *verb], **options) as server:
        try:
            printed, opened = (server.stdout.readline().split()[-1] for _ in range(2))
            root, token = printed.split("?token=")
            assert httpx.get(root).status_code == 401
            assert [httpx.get(url).status_code for url in (opened, opened, printed)] == [
                303,
                401,
                303,
            ]
            removed = stored.remove(id=stored.list()[0].id)
            with httpx.Client(headers={"Authorization": f"Bearer {token}"}) as client:
                for _ in range(300):
                    if (crops := client.get(f"{root}api/health").json()["crops"]) == len(
                        stored.list()
                    ):
                        break
                    threading.Event().wait(0.1)
            assert crops == len(os.listdir(people / "gate")) - removed
        finally:
            server.kill()
