"""Ways to drive a console in tests: as its page does, and on a real port."""

import contextlib
import csv
import io
import threading
import uuid

from fastapi.testclient import TestClient

from reid_jax.console.access import Access
from reid_jax.console.server import create_app, http_server, listen
from reid_jax.console.service import ConsoleService

TOKEN = "a-token-long-enough"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def client_of(site, log=None, **options):
    service = ConsoleService(site, log and str(log), **options)
    client = TestClient(
        create_app(service, Access(token=TOKEN)), "http://localhost", headers=BEARER
    )
    client.service = service
    return client


def body(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def start(client, row=0, **fields):
    id = str(client.service.snapshot.query_ids[row])
    return body(client.post("/api/searches", json={"id": id, **fields}))


def upload_to(client, data, **fields):
    return body(client.post("/api/uploads", files={"image": ("crop.jpg", data)}, data=fields))


def send(client, state, kind, **fields):
    seen = {"place": state["place"], "revision": state["revision"], "key": uuid.uuid4().hex}
    return client.post(f"/api/searches/{state['id']}/events", json={"kind": kind, **seen, **fields})


def act(client, state, kind, **fields):
    return body(send(client, state, kind, **fields))


def decide(client, state, kind, rank=1, **fields):
    return act(client, state, kind, id=state["hits"][rank - 1]["id"], rank=rank, **fields)


def look(client, state, **place):
    return act(client, state, "look", place=place)


def described(client, number, **place):
    return body(client.get(f"/api/searches/{number}", params=place))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def exported(client, number):
    return rows_of(client.get(f"/api/searches/{number}/export").text)


@contextlib.contextmanager
def listening(service, token=TOKEN, port=0):
    """Serve from a thread, and give the address."""
    server = http_server(service, Access(token=token))
    with listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
