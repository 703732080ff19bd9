"""How the time and memory of `adapt` and `gallery people` grow, on generated people.

    python benchmarks/adaptation.py runs/demo [PEOPLE ...]

`adapt` takes one step, as its steps are limited whatever the size. What is left grows: reading the
crops, and embedding and grouping them twice.
"""

import sys
import tempfile

from timing import REID_JAX, print_header, print_row, whole_process

from reid_jax import files
from reid_jax.data import pedestrians

model, sizes = sys.argv[1], [int(size) for size in sys.argv[2:]] or [400, 4000]
print_header("crops", "`adapt --steps 1`", "`embed`", "`gallery people`")
for people in sizes:
    with tempfile.TemporaryDirectory() as scratch:
        folder = files.absolute(scratch)
        pedestrians.generate(folder, people, seed=7)
        (folder / "records.csv").unlink()  # It is then a folder for each camera, with no label.
        jobs = (
            ["adapt", folder, "--model", model, "--out", folder / ".run", "--steps", 1],
            ["embed", folder, "--model", model, "--out", folder / ".f.npz"],
            ["gallery", "people", folder / ".f.npz"],
        )
        cells = ["{:.1f} s, {:,.0f} MB".format(*whole_process(*REID_JAX, *job)) for job in jobs]
        assert files.read_json(folder / ".run/adapt/results.json", 1)["meta"]["steps_trained"]
        print_row(f"{len(list(folder.glob('*/*.jpg'))):,}", *cells)
