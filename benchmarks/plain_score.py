"""`reid-jax score` beside plain NumPy that sorts every row of every trial, as whole processes.

python benchmarks/plain_score.py FEATURES.npz
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from timing import REID_JAX, print_header, print_row, whole_process

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

METHODS = ("single", "mean", "max", "score", "max_prob")


def plain(path, out):
    """The tests' oracle, with each trial's distances from one matrix product."""
    arrays = dict(np.load(path))
    query, gallery = (
        arrays[f"{split}_features"].astype(np.float32) for split in ("query", "gallery")
    )
    metrics, last = defaultdict(list), None
    for protocol in ("cmc", "fsp", "vsp"):
        for views, kept in oracles.probes(arrays, protocol):
            if last is None or not np.array_equal(kept, last):
                crops, people, last = gallery[kept], arrays["gallery_person"][kept], kept
                lengths = np.einsum("nd,nd->n", crops, crops)

            def distances(a, b, lengths=lengths):
                return np.sqrt(np.maximum((a**2).sum(1)[:, None] + lengths - 2 * a @ b.T, 0))

            right = people == arrays["query_person"][views[0]]
            for method in METHODS[: 1 if protocol == "cmc" else None]:
                row = oracles.probe_metrics(method, query[views], crops, right, distances)
                metrics[f"{protocol} {method} {len(views)}"].append(row)
    Path(out).write_text(json.dumps({key: np.mean(rows, 0)[3] for key, rows in metrics.items()}))


if len(sys.argv) == 3:
    plain(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as folder:
        ours = whole_process(*REID_JAX, "score", sys.argv[1], "--json", f"{folder}/ours")
        theirs = whole_process(sys.executable, __file__, sys.argv[1], f"{folder}/plain")
        rows, expected = (json.loads(Path(folder, name).read_text()) for name in ("ours", "plain"))
    gap = max(
        abs(r["mAP"] - expected[f"{r['protocol']} {r['method']} {r['k']}"]) for r in rows["rows"]
    )
    print_header("reid-jax, s", "plain NumPy, s", "speed-up", "largest mAP difference")
    print_row(ours[0], theirs[0], f"{theirs[0] / ours[0]:.0f}×", gap)
