"""Reads MARS's real tables, and scores random features by tracks beside a plain loop.

    python benchmarks/mars.py INFO

INFO holds the three `.mat` tables. The frames' names are made up from them, and no image is needed.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from reid_jax import score
from reid_jax.data.layouts import load_dataset
from reid_jax.report.inspection import describe


def names(table: np.ndarray) -> list[str]:
    return [
        f"{'00-1' if person < 0 else f'{person:04}'}C{camera}T{row:04}F{frame + 1:03}.jpg"
        for row, (first, last, person, camera) in enumerate(table.tolist())
        for frame in range(last - first + 1)
    ]


def plain_loop(frames: np.ndarray, table: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return rank-1 and mAP, with every track in the gallery and junk passed over."""
    means = np.array([frames[first - 1 : last].mean(0, float) for first, last in table[:, :2]])
    person, camera, figures = table[:, 2], table[:, 3], []
    for query in queries:
        order = np.argsort(np.linalg.norm(means - means[query], axis=1), kind="stable")
        junk = (person == -1) | ((person == person[query]) & (camera == camera[query]))
        places = np.flatnonzero(person[order[~junk[order]]] == person[query]) + 1
        figures.append([places[0] == 1, np.mean(np.arange(1, len(places) + 1) / places)])
    return 100 * np.mean(figures, axis=0)


def main(info: Path) -> None:
    sides = ("train", "test")
    tables = {s: loadmat(info / f"tracks_{s}_info.mat")[f"track_{s}_info"] for s in sides}
    with tempfile.TemporaryDirectory() as root:
        copy = shutil.copytree(info, Path(root) / "info")
        for side, table in tables.items():
            (copy / f"{side}_name.txt").write_text("\n".join(names(table)))
        start = time.perf_counter()
        dataset = load_dataset(root)
        print(f"Read in {time.perf_counter() - start:.1f} s.", describe(dataset), sep="\n")

    table, rng = tables["test"], np.random.default_rng(0)
    sizes = table[:, 1] - table[:, 0] + 1
    looks = rng.normal(size=(1502, 32))[table[:, 2]] + 0.8 * rng.normal(size=(len(table), 32))
    frames = (np.repeat(looks, sizes, 0) + rng.normal(size=(sizes.sum(), 32))).astype(np.float32)
    place = {name: row for row, name in enumerate(names(table))}
    arrays = {}
    for split in ("query", "gallery"):
        records = dataset.split(split).records
        rows = [place[path.rpartition("/")[2]] for path in records.path.tolist()]
        arrays |= {f"{split}_{k}": v for k, v in records.crops(frames[rows]).columns().items()}
    start = time.perf_counter()
    (row,) = score(arrays, ["cmc"], ["single"])["rows"]
    print(f"\nscore: {row['rank1']} / {row['mAP']}, in {time.perf_counter() - start:.1f} s")
    queries = loadmat(info / "query_IDX.mat")["query_IDX"].ravel() - 1
    print("plain loop: {:.4f} / {:.4f}".format(*plain_loop(frames, table, queries)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
