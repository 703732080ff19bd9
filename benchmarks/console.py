"""From a click to the new list, through a real server on loopback, and the index's recall.

    python benchmarks/console.py RUN                      # The run's own gallery.
    python benchmarks/console.py RUN --crops 1000000      # Perturbed copies of it.

RUN must have trained `gru_mloss`; the `features` recipe will do. Pictures are not fetched.
"""

import argparse
import resource
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from timing import print_header, print_row

from reid_jax import Crops, FeatureSet, Run, Search
from reid_jax.console.access import Access
from reid_jax.console.server import http_server, listen
from reid_jax.console.service import ConsoleService
from reid_jax.matching.distances import blocks
from reid_jax.matching.rank import Ranker
from reid_jax.retrieval.log import Log
from reid_jax.retrieval.site import Site

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--crops", type=int)
args = parser.parse_args()

rng, run = np.random.default_rng(0), Run.load(args.run)
features = run.features()
if args.crops:
    real = features["gallery"]
    rows = np.resize(np.arange(len(real)), args.crops)
    copies = real.features[rows]
    for block in blocks(*copies.shape):
        copies[block] += 0.3 * real.features.std(0) * rng.standard_normal(copies[block].shape, "f4")
    features = FeatureSet(
        {**features.splits, "gallery": Crops(copies, real.camera[rows])}, model=features.model
    )
gallery, queries = run.gallery(features), rng.choice(len(features["query"]), 16, replace=False)


def follow(client, id):
    """Confirm the top crop in each open camera. Return the seconds of each click, and the lists."""
    state, times, lists = client.post("/api/searches", json=signed(id=id)).json(), [], []
    for _ in gallery.cameras[1:]:
        seen = {"place": state["place"], "revision": state["revision"]}
        event = signed(kind="confirm", id=state["hits"][0]["id"], rank=1, **seen)
        start = time.perf_counter()
        state = client.post(f"/api/searches/{state['id']}/events", json=event).json()
        times.append(time.perf_counter() - start)
        lists.append([hit["id"] for hit in state["hits"]])
    return times, lists


def signed(**fields):
    """As the page sends them."""
    return fields | {"operator": "desk", "key": uuid.uuid4().hex}


def recall(method):
    """Compare the index with exact search in one camera, a block of it at a time."""
    camera = gallery.cameras[0]
    rows, searches = gallery.rows_in(camera), []
    for index, row in enumerate(queries):
        own = np.flatnonzero(features["query"].person == features["query"].person[row])
        searches.append(Search(gallery, features["query"][own[: 1 + index % 3]], method))
    exact = [[] for _ in searches]
    for block in blocks(len(rows), 1, 20_000):
        ranker = Ranker(run.gru(method).method(), gallery.crops[rows[block]])
        for search, distances in zip(searches, exact):
            distances.append(ranker.distances(search.views))
    best = [rows[np.argsort(np.concatenate(distances))[:25]] for distances in exact]
    return np.mean([np.isin(s.ranked(camera, 25).rows, top) for s, top in zip(searches, best)])


print(f"{len(gallery.crops):,} crops of width {gallery.crops.features.shape[1]}")
print_header(
    "method",
    "search",
    "start-up, s",
    "median, ms",
    "95th, ms",
    "8 at once: 95th, ms",
    "recall@25",
    "peak, GB",
)
for method in (gallery.default_method, "mean", "gru_mloss"):
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        site, access = Site(run, gallery, features["query"], Log), Access()
        service = ConsoleService(site, f"{folder}/log", method)
        server, ids = http_server(service, access), service.snapshot.query_ids[queries].tolist()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}",
            headers={"Authorization": f"Bearer {access.token}"},
            timeout=900,
        ) as client:
            start = time.perf_counter()
            service.snapshot.warm_up(method)
            follow(client, ids[0])
            first = time.perf_counter() - start
            alone = [follow(client, id) for id in ids]
            with ThreadPoolExecutor(8) as pool:
                together = list(pool.map(lambda id: follow(client, id), ids))
        server.should_exit = True
        thread.join()
    assert [lists for _, lists in together] == [lists for _, lists in alone], (
        "searches disturbed each other"
    )
    alone, together = (1000 * np.ravel([times for times, _ in each]) for each in (alone, together))
    exact = gallery.rankers.is_exact(method)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    times = np.median(alone), np.percentile(alone, 95), np.percentile(together, 95)
    print_row(
        method, "exact" if exact else "index", first, *times, "" if exact else recall(method), peak
    )
