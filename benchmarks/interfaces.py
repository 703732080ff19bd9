"""Seconds and peak megabytes of every interface, as whole processes, at three sizes.

    python benchmarks/interfaces.py [PEOPLE ...]

The data is generated: about 13 images a person. Training is cut to a few steps, since its length is
a setting and not a size. Compiled code is cached, as in any run after the first.
"""

import sys
import tempfile

import cv2
import numpy as np
from timing import REID_JAX, print_header, print_row, whole_process

from reid_jax import files
from reid_jax.data import pedestrians

SHORT = "--config.backbone.steps=50 --config.fusion.steps=10 --config.data.held_out=0.4"
RUN = f"--config.data.root={{0}}/people --workdir {{0}}/run {SHORT}"
CROP = "{0}/people/gate/walker_001_0.jpg"
COMMANDS = {
    "--help": "--help",
    "inspect": "inspect {0}/people",
    "prepare": "prepare {0}/people --out {0}/shards",
    "extract": "extract {0}/video.avi --out {0}/walkers",
    "run cmc": f"run cmc:demo {RUN}",
    "run fsp": f"run fsp:demo {RUN}",
    "run vsp": f"run vsp:demo {RUN} --eval_only",
    "embed": "embed {0}/people --model {0}/run --out {0}/f.npz",
    "score": "score {0}/f.npz",
    "search": f"search {CROP} --model {{0}}/run",
    "gallery add": "gallery add {0}/site {0}/people --model {0}/run",
    "search --gallery DIR": f"search {CROP} --gallery {{0}}/site",
    "export": "export {0}/run --out {0}/exported",
    "run operator_loop": f"run operator_loop:demo {RUN} --config.eval.methods=mean,adaptive",
    "run studies": f"run studies:demo {RUN} --config.studies.seeds=1 "
    "--config.studies.m_weights=0.01 --config.studies.test_orders=2",
    "run hierarchical": f"run hierarchical:demo {RUN} --config.siamese.steps=10",
}
PROGRAMS = {
    "the API: load, search, confirm": f"""
from reid_jax import Run
run = Run.load("{{0}}/run")
search = run.search(["{CROP}"], run.gallery())
search.confirm(search.rank("hall")[0].row)
search.rank("lift")""",
    "serve, until ready": """
import uvicorn
from reid_jax.commands import main
uvicorn.Server.run = lambda *args: None
main(["serve", "--model", "{0}/run", "--port", "0"])""",
}


def film(path, frames):
    """Write walkers who cross one after another."""
    video = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 10, (640, 360))
    for frame in range(frames):
        look = pedestrians.random_look(np.random.default_rng(frame // 28))
        figure = np.asarray(pedestrians.draw_walker(look, "right", np.sin(frame)))
        scene, left = np.full((360, 640, 3), (170, 150, 90), np.uint8), 10 + 20 * (frame % 28)
        np.copyto(scene[100:228, left : left + 64], figure[..., :3], where=figure[..., 3:] > 0)
        video.write(scene)
    video.release()


sizes, columns = [int(size) for size in sys.argv[1:]] or [40, 150, 1500], []
for people in sizes:
    with tempfile.TemporaryDirectory() as folder:
        pedestrians.generate(files.absolute(folder) / "people", people, seed=7)
        film(f"{folder}/video.avi", people)
        jobs = [[*REID_JAX, *command.format(folder).split()] for command in COMMANDS.values()]
        jobs += [[sys.executable, "-c", program.format(folder)] for program in PROGRAMS.values()]
        columns.append(["{:.2f} s, {:,.0f} MB".format(*whole_process(*job)) for job in jobs])
print_header("", *(f"{people:,} people" for people in sizes))
for row in zip([*(f"`{name}`" for name in COMMANDS), *PROGRAMS], *columns):
    print_row(*row)
