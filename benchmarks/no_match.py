"""How often "no match" errs at a chosen 5%, with the default method and one view.

    python benchmarks/no_match.py FEATURES.npz ... [--calibration-people 10] [--same-frame]

The calibration people are the file's held-out ones, or else a hundred of its test people. They are
moved to the day before the gallery. Each cell is the share of strangers who match, and the share
of present people, seen by another camera, none of whose crops does. In one camera, a stranger is
someone whom it never saw: `absent` from the whole gallery, or seen `elsewhere` in it.

--same-frame calibrates with no label instead, on the pairs of crops that share a camera and a time.
"""

import argparse
import dataclasses

import numpy as np
from shapes import Shape, draw, pools
from timing import print_row

from reid_jax import FeatureSet, Gallery
from reid_jax.labels import codes, groups
from reid_jax.retrieval.rankers import Scope

DAY, RATE, TIMED = 86_400, 0.05, 400
KINDS = [(1, "all"), (2, "two"), (5, "one"), (5, "lone"), (0, "person"), (0, "once"), (0, "all")]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+")
parser.add_argument("--calibration-people", type=int, default=100)
parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100, 500])
parser.add_argument("--draws", type=int, default=4)
parser.add_argument("--same-frame", action="store_true")
args = parser.parse_args()


def same_frame_threshold(gallery, name, scope):
    """Two boxes in one frame are two people. Each crop searched is one such chance."""
    crops, pairs = gallery.rankers.by_camera, []
    frames = groups(codes(crops.camera + " " + crops.time.astype(str)))
    for rows in (rows for rows in frames if len(rows) > 1):
        distances = gallery.rankers.ranker(name).compare(crops[rows], rows)
        pairs += list(
            distances(np.arange(len(rows))[:, None], None)[~np.eye(len(rows), dtype=bool)]
        )
    chances = len(gallery.rankers.rows(scope))
    return np.quantile(pairs, 1 - (1 - RATE) ** (1 / chances)) if pairs else np.nan


def errors(gallery, name, query, filmed, camera=None):
    """Return, by kind of person, whether each search erred."""
    scope = Scope((camera,) if camera else tuple(gallery.cameras))
    query = query[query.camera != camera]
    if args.same_frame:
        threshold = same_frame_threshold(gallery, name, scope)
    else:  # A query's time moves its threshold.
        rows = range(1 if query.time is None else len(query))
        threshold = np.array([[gallery.threshold(name, query[r : r + 1], scope)] for r in rows])
    fuse = gallery.rankers.ranker(name).compare(query, gallery.rankers.places(scope))
    passed = fuse(np.arange(len(query))[:, None], None) <= threshold
    seen = filmed[gallery.rankers.rows(scope)]
    own = query.person[:, None] == seen.person
    findable = own & (query.camera[:, None] != seen.camera)
    present = np.isin(query.person, filmed.person)
    return {
        "absent": passed[~present].any(1),
        "elsewhere": passed[present & ~own.any(1)].any(1),
        "misses": ~(passed & findable)[findable.any(1)].any(1),
    }


def measure(shape, queries, pool, held_out):
    rng, found = np.random.default_rng(0), {}
    for _ in range(args.draws):
        source = pool if held_out is None else held_out
        people = rng.permutation(np.unique(source.person))[: args.calibration_people]
        impostors = source[np.isin(source.person, people)]
        impostors = dataclasses.replace(impostors, time=impostors.time - DAY)
        others = people if held_out is None else []
        filmed, told = draw(shape, pool[~np.isin(pool.person, others)], rng)
        query = queries[~np.isin(queries.person, others)]
        untimed = dataclasses.replace(query, time=None)
        absent = ~np.isin(query.person, filmed.person)
        some = [rng.permutation(np.flatnonzero(kind))[:TIMED] for kind in (absent, ~absent)]
        some = query[np.concatenate(some)]
        gallery = Gallery(told, held_out=impostors)
        searches = {"default": (gallery.default_method, untimed, filmed)}
        if shape.cameras != "person" and not args.same_frame:
            searches["timed"] = gallery.default_for(some), some, filmed
            for camera in gallery.cameras if len(gallery.cameras) > 1 else ():
                searches[f"camera {camera}"] = (*searches["default"], camera)
        for column, search in searches.items():
            for kind, erred in errors(gallery, *search).items():
                found.setdefault((column.split()[0], kind), []).extend(erred)
    return {
        key: 100 * np.mean(erred)
        for key, erred in found.items()
        if len(erred) >= 1_000 or (key[1] == "misses" and erred)
    }


COLUMNS = {
    "the default": [("default", "absent"), ("default", "misses")],
    "with the query's time": [("timed", "absent"), ("timed", "misses")],
    "one camera: absent / elsewhere / misses": [
        ("camera", kind) for kind in ("absent", "elsewhere", "misses")
    ],
}
for path in args.files:
    print(f"\n{path}\n")
    print_row("people × crops, cameras", *COLUMNS)
    features = FeatureSet.load(path)
    data = *pools(path)[:2], features.training(held_out=True)
    for shape in (Shape(people, *kind) for people in args.sizes for kind in KINDS):
        rates = measure(shape, *data)
        cells = (
            [f"{rates[k]:.1f}" if k in rates else "-" for k in keys] for keys in COLUMNS.values()
        )
        print_row(shape, *map(" / ".join, cells))
