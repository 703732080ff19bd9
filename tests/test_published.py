"""Models by name, against a stand-in for the hub on loopback; and local models, with no network."""

import hashlib
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import cli, feature_arrays, python, refusal
from pytorch import seeded

from reid_jax import FeatureSet, Run, UserError
from reid_jax.models import published

NAME = published.DEFAULT
# The hub's client reads its address when it is imported, so each download has a process.
DOWNLOAD = """
import sys, time
from reid_jax.commands import main
from reid_jax.models.published import DEFAULT, PUBLISHED
PUBLISHED[DEFAULT] = PUBLISHED[DEFAULT]._replace(sha256=sys.argv[1])
time.sleep = lambda seconds: None  # Between the client's own tries.
main(["models", "--download", DEFAULT])
"""
CONTENT = bytes(range(256)) * 400


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        self.send_header("X-Repo-Commit", published.PUBLISHED[NAME].revision)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.body)

    def log_message(self, *args): ...


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.body, server.folder = [], CONTENT, tmp_path / "models"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download(hub, port=0):
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    env = kept | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port or hub.server_port}",
        "HF_HOME": str(hub.folder.parent / "hub"),
        "REID_JAX_MODELS": str(hub.folder),
    }
    command = [sys.executable, "-c", DOWNLOAD, hashlib.sha256(CONTENT).hexdigest()]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def test_a_model_is_announced_and_fetched_once_at_its_pinned_revision(hub):
    model, first = published.PUBLISHED[NAME], download(hub)
    assert (hub.folder / model.file).read_bytes() == CONTENT
    assert all(fact in first.stderr for fact in ("17.3 MB", model.repository, "research only"))
    assert set(hub.asked) == {f"/{model.repository}/resolve/{model.revision}/{model.file}"}
    hub.asked.clear()
    again = download(hub)
    assert (again.stdout, again.stderr, hub.asked) == (f"{hub.folder / model.file}\n", "", [])


@pytest.mark.parametrize(
    ("body", "message"),
    [(CONTENT[::-1], "wrong checksum"), (CONTENT[:999], "Try again")],
    ids=["wrong", "cut"],
)
def test_a_wrong_or_cut_off_file_is_dropped_and_the_next_try_works(hub, body, message):
    hub.body = body
    failed = download(hub)
    assert failed.returncode == 1 and message in failed.stderr.splitlines()[-1]
    assert not list(hub.folder.iterdir())
    hub.body = CONTENT
    assert download(hub).returncode == 0


def test_with_no_network_the_message_says_where_to_put_the_file(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = download(hub, closed.getsockname()[1]).stderr.splitlines()[-1]
    assert message.startswith(f"Error: Cannot download {NAME}") and "REID_JAX_MODELS" in message


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    """Puts a small OSNet in the user's folder, as the default model."""
    path = seeded.checkpoint("osnet_ain_x0_25", tmp_path)
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    model = published.PUBLISHED[NAME]._replace(file=path.name, sha256=checksum)
    monkeypatch.setitem(published.PUBLISHED, NAME, model)
    monkeypatch.setenv("REID_JAX_MODELS", str(tmp_path))
    return path


def test_every_verb_takes_the_default_model_when_none_is_given(in_folder, people, tmp_path, capsys):
    (crops := tmp_path / "crops").mkdir()
    for index, image in enumerate(sorted(people.rglob("*.jpg"))[:60:10]):
        query = shutil.copy(image, crops / f"{index}.jpg")
    cli("embed", crops, "--out", tmp_path / "f.npz")
    stored = FeatureSet.load(tmp_path / "f.npz")["gallery"].features[-1:]
    np.testing.assert_allclose(stored, Run.load(in_folder).embed([query]), atol=1e-6)
    cli("gallery", "add", tmp_path / "site", crops)
    for gallery in ("f.npz", "site"):
        capsys.readouterr()
        cli("search", query, "--gallery", tmp_path / gallery, "--method=mean", "--format=csv")
        assert "5.jpg" in capsys.readouterr().out.splitlines()[1]
    cli("models")
    assert f"{NAME} (the default)\n  size        17.3 MB, downloaded" in capsys.readouterr().out


def test_nothing_is_downloaded_to_search_another_models_features(tmp_path, monkeypatch):
    monkeypatch.setenv(published.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(published, "fetch", pytest.fail)
    (query := tmp_path / "a.jpg").touch()
    np.savez(tmp_path / "f.npz", **feature_arrays())
    assert "model that made" in refusal("search", query, "--gallery", tmp_path / "f.npz")


def test_another_file_under_a_models_name_is_refused_and_left(in_folder):
    in_folder.write_bytes(b"other weights")
    with pytest.raises(UserError, match="checksum differs"):
        Run.load(NAME)
    assert in_folder.read_bytes() == b"other weights"


LOCAL_WORK = """
import socket, sys
from reid_jax.commands import main
model, people, image, out = sys.argv[1:]
main(["export", model, "--format=onnx", "--int8", people, "--out", f"{out}/onnx"])
main(["embed", people, "--model", f"{out}/onnx/model.onnx", "--out", f"{out}/f.npz"])
main(["gallery", "add", f"{out}/site", people, "--model", model])
main(["search", image, "--gallery", f"{out}/site"])
with socket.create_server(("127.0.0.1", 0)) as own:  # Shows that the trace would see a call.
    socket.create_connection(own.getsockname()).close()
    print(own.getsockname()[1])
"""


@pytest.mark.skipif(not (shutil.which("strace") or os.environ.get("CI")), reason="needs strace")
def test_embedding_and_searching_open_no_connection(run, people, tmp_path):
    """It watches system calls, as telemetry comes from compiled code that Python never sees."""
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    watch = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "calls",
        "-etrace=connect,sendto,sendmsg,sendmmsg",
    ]
    work = [sys.executable, "-c", LOCAL_WORK, run, people, next(people.rglob("*.jpg")), tmp_path]
    port = subprocess.check_output([*watch, *work], env=env, text=True).split()[-1]
    calls = [line for line in (tmp_path / "calls").read_text().splitlines() if "AF_INET" in line]
    assert len(calls) == 1 and f"htons({port})" in calls[0]


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    code = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def watch(event, details):
    if event == "import" and details[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
import reid_jax.onnx.int8
"""
    assert python(code) == "1\n"
