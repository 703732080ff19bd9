"""An output is whole or absent, destroys nothing, and can be made again after an interruption."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys

import pytest
from conftest import cli, refusal
from PIL import Image

from reid_jax import Run, UserError, files, outputs
from reid_jax.data.layouts import load_dataset
from reid_jax.retrieval.log import Log


def test_results_replace_only_results(feature_file, tmp_path):
    flags = ["score", feature_file, "--protocols", "cmc", "--json"]
    for name, content in (("other.npz", feature_file.read_bytes()), ("notes.json", b'{"rows": 1}')):
        (tmp_path / name).write_bytes(content)
        assert "will not be overwritten" in refusal(*flags, tmp_path / name)
        assert (tmp_path / name).read_bytes() == content
    (tmp_path / "link.json").symlink_to(feature_file)
    assert "also an input" in refusal(*flags, tmp_path / "link.json")
    os.mkfifo(tmp_path / "pipe")
    for odd in (tmp_path, tmp_path / "pipe"):
        assert "will not be overwritten" in refusal(*flags, odd)
    (tmp_path / "out.json").touch()
    cli(*flags, tmp_path / "out.json")
    cli(*flags, tmp_path / "out.json", "--seed", 3)
    assert '"seed": 3' in (tmp_path / "out.json").read_text()


def test_features_and_strips_replace_only_their_own_kind(run, people, tmp_path):
    site, gallery = tmp_path / "site", tmp_path / "g.npz"
    site.mkdir()
    for name, crop in zip("ab", sorted(people.glob("gate/*"))):
        Image.open(crop).save(site / f"{name}.png")
    (site / "records.csv").write_text("path,camera\na.png,door\nb.png,door\n")
    embed = ["embed", site, "--model", run, "--out"]
    search = ["search", site / "a.png", "--model", run, "--gallery", gallery, "--strip"]
    for _ in range(2):
        cli(*embed, gallery)
        cli(*search, tmp_path / "strip.png")
    for verb, precious in (
        (embed, site / "records.csv"),
        (embed, Run.load(run).stages["features"]),
        (search, gallery),
        (search, site / "a.png"),
        (search, site / "b.png"),
    ):
        before = precious.read_bytes()
        assert "overwritten" in refusal(*verb, precious) and precious.read_bytes() == before


def test_the_console_does_not_log_into_another_programs_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "own.db")) as database:
        database.execute("CREATE TABLE visitors (name)")
    flags = ["--model", tmp_path / "absent", "--log", tmp_path / "own.db"]
    assert "is not a console log" in refusal("serve", *flags)
    Log(str(tmp_path / "log.db"))
    assert "no finished run" in refusal("serve", *flags[:-1], tmp_path / "log.db")


KILLED = """
import os, signal, sys
from reid_jax import files, outputs
out, moves = files.absolute(sys.argv[1]), iter(range(int(sys.argv[2])))

def replace(path, target, replace=type(out).replace):
    if target.parent == out and next(moves, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(path, target)

type(out).replace = replace
with outputs.filling(out) as folder:
    for name in ("a/1.png", "b/1.png"):
        files.write(folder / name, b"")
"""


@pytest.mark.parametrize("moves", [0, 1])
def test_a_killed_command_leaves_nothing_that_blocks_the_next(tmp_path, moves):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(moves)])
    assert killed.returncode == -signal.SIGKILL
    if not moves:
        with pytest.raises(UserError, match="no usable images"):
            load_dataset(tmp_path, allow_unlabelled=True)
    with outputs.filling(files.absolute(tmp_path)) as folder:
        files.write(folder / "c.txt", "")
    assert os.listdir(tmp_path) == ["c.txt"]


def test_a_second_command_does_not_clear_the_firsts_work(tmp_path):
    out = files.absolute(tmp_path)
    with outputs.filling(out) as folder:
        files.write(folder / "a.txt", "")
        with pytest.raises(UserError, match="Another command"), outputs.filling(out):
            pass
    assert os.listdir(tmp_path) == ["a.txt"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_an_interrupted_export_leaves_the_users_folder_as_it_was(run, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(files, "write_json", fail)  # The last file.
        cli("export", run, "--out", tmp_path)
    assert os.listdir(tmp_path) == []
    cli("export", run, "--out", tmp_path)
    assert Run.load(tmp_path).embedder.fingerprint == Run.load(run).embedder.fingerprint


FULL_DISK = """
import resource, signal
from reid_jax.commands import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
main()
"""


def test_prepare_on_a_full_disk_gives_one_message_and_leaves_nothing(people, tmp_path):
    command = [sys.executable, "-B", "-c", FULL_DISK, "prepare", people, "--out", tmp_path / "out"]
    message = subprocess.run(command, capture_output=True, text=True).stderr
    assert "Error: Cannot write" in message and "Traceback" not in message
    assert os.listdir(tmp_path) == []


def test_prepared_cut_outs_and_masks_are_seen_as_their_sources_are(tmp_path):
    Image.new("RGB", (4, 8), (9, 9, 9)).save(tmp_path / "a.png", transparency=(9, 9, 9))
    Image.new("RGBA", (4, 8), (255, 0, 0, 0)).save(tmp_path / "mask.png")
    (tmp_path / "records.csv").write_text("path,camera,mask\na.png,door,mask.png\n")
    cli("prepare", tmp_path, "--out", tmp_path / "out")
    prepared = load_dataset(tmp_path / "out")
    assert prepared.folder.open("a.png").getpixel((0, 0)) == (128, 128, 128)
    assert prepared.folder.open_mask("mask.png").getextrema() == (0, 0)
    assert prepared.notes == ("Took 1 image(s) and 1 mask(s), and left out nothing.",)
