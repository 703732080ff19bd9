"""Writes one small file of every stored format, from generated people, and packs them.

    PYTHONPATH=CHECKOUT python tests/released/make.py tests/released/VERSION.tar.xz

CHECKOUT is the release. 0.1.0.tar.xz is from commit 7edcbcf, whose interface this script uses.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

PROGRAM = [sys.executable, "-c", "from reid_jax.commands import main; main()"]
FLAGS = [
    "--config.data.root=people",
    "--config.data.held_out=0.5",
    "--config.data.feed=resident",
    "--config.backbone.steps=120",
    "--config.fusion.steps=20",
    "--config.fusion.width=16",
]


def reid_jax(*args):
    return subprocess.run([*PROGRAM, *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def stopped_run():
    flags = [*FLAGS, "--workdir=stopped", "--config.train.save_seconds=0"]
    with subprocess.Popen([*PROGRAM, "run", "fsp:demo", *flags]) as process:
        while not any(Path("stopped").glob("stages/*/checkpoints/[89]0")):
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)


def console_log():
    """Make every kind of decision, and return each search's export."""
    import httpx

    verb = ["serve", "--model", "finished", "--gallery", "features.npz", "--port", "0"]
    with subprocess.Popen([*PROGRAM, *verb], stdout=subprocess.PIPE, text=True) as server:
        client = httpx.Client(base_url=server.stdout.readline().split()[-1] + "api", timeout=60)
        picture = min(Path("people").glob("gate/*")).read_bytes()
        exports = []
        for start in (
            {"url": "searches", "json": {"row": 3}},
            {"url": "uploads", "content": picture},
        ):
            state = client.post(**start).json()
            for kind in ("reject", "confirm", "confirm", "undo", "method", "absent", "confirm"):
                event = {"kind": kind, "camera": state["camera"]}
                if kind in ("confirm", "reject"):
                    event |= {"row": state["hits"][1]["row"], "rank": 2}
                elif kind == "method":
                    event["method"] = "mean"
                state = client.post(f"searches/{state['id']}/events", json=event).json()
            exports.append(client.get(f"searches/{state['id']}/export").text)
        server.terminate()
    return exports


def main(archive):
    from reid_jax import files
    from reid_jax.data import pedestrians

    folder = Path("/tmp/reid-jax-release")  # Feature files and manifests name it.
    folder.mkdir()
    os.chdir(folder)
    pedestrians.generate(files.absolute("people"), 30)
    reid_jax("run", "fsp:demo", *FLAGS, "--workdir=finished")
    stopped_run()
    reid_jax("embed", "people", "--model", "finished", "--out", "features.npz")
    reid_jax("export", "finished", "--out", "export")
    reid_jax("prepare", "people", "--out", "prepared")
    Path("expected.json").write_text(json.dumps({"flags": FLAGS, "exports": console_log()}))
    for run in ("finished", "stopped"):
        shutil.rmtree(f"{run}/tensorboard")
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        packed.add(".")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
