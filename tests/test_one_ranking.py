"""Scoring, a report's strip, `search` and the console give one list."""

import json

import numpy as np
import pytest
from conftest import cli, feature_arrays
from consoles import act, client_of, look, start

from reid_jax import FeatureSet, Gallery, Run, Search, score
from reid_jax.evaluation.contenders import Contender
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import PROTOCOLS, Probes, Rules, Trials
from reid_jax.evaluation.scoring import by_ranker, ranked_lists
from reid_jax.matching.methods import GRUS, METHODS
from reid_jax.matching.rank import Ranker
from reid_jax.report.strips import scored_lists
from reid_jax.retrieval.site import open_site


def trials_of(features, protocol):
    return PROTOCOLS[protocol](
        CameraCoverage.of(features["query"], features["gallery"]), Rules(), 0
    )


def scored(trials, compare, views, rows):
    """The top ten of the distances that scoring counts its ranks in, by a plain sort."""
    probes = Probes("", rows, np.array([views]), np.ones(1))
    ((_, block),) = ranked_lists(Trials("fsp", trials.coverage, [probes]), probes, compare)
    return rows[np.argsort(block.distances[0], kind="stable")[:10]].tolist()


@pytest.mark.parametrize("method", [*METHODS, *GRUS])
def test_every_route_gives_the_same_list(run, people, method, tmp_path, capsys):
    model = Run.load(run)
    features, gallery = model.features(), model.gallery()
    query, crops, trials = features["query"], features["gallery"], trials_of(features, "fsp")
    compare = Contender(features, gallery.rankers.method(method)).compare()
    camera, rows = trials.probes[0].name, trials.probes[0].rows
    strips = list(scored_lists(trials, compare))
    assert [len(views) for views, _ in strips] == [1, 2, 3, 4] * 2
    for views, top in strips:
        assert top.tolist() == scored(trials, compare, views, rows)
        assert top.tolist() == [
            hit.row for hit in Search(gallery, query[views], method).rank(camera, 10)
        ]

    # The command takes one camera and time for all of its images.
    views, top = strips[0 if method == "adaptive_time" else 2]
    known = ["--query-camera", query.camera[views[0]], "--query-time", query.time[views[0]]]
    flags = ["--model", run, "--method", method, "--camera", camera, "--format", "json", *known]
    cli("search", *(people / path for path in query.path[views]), *flags)
    assert [hit["path"] for hit in json.loads(capsys.readouterr().out)["hits"]] == list(
        crops.path[top]
    )

    # The console's later views are gallery crops, so scoring is given the same as queries.
    client = client_of(open_site(run, None), tmp_path / "log", method=method)
    other = int(np.argmax(crops.camera != camera))
    state = start(client, int(views[0]))
    joined = FeatureSet({**features.splits, "query": query + crops[other : other + 1]})
    compare = by_ranker(
        Ranker(gallery.rankers.method(method), crops, gallery.train), joined["query"]
    )
    for kind, asked in (("look", views[:1]), ("confirm", [views[0], len(query)])):
        state = act(client, state, kind, id=gallery.ids[other])
        hits = look(client, state, camera=camera)["hits"]
        assert [gallery.row_of(hit["id"]) for hit in hits[:10]] == scored(
            trials_of(joined, "cmc"), compare, asked, rows
        )


@pytest.mark.parametrize("method", ["max_prob", "adaptive"])
def test_a_search_of_several_cameras_is_the_list_that_vsp_scores(method):
    features = FeatureSet.from_arrays(feature_arrays(people=40))
    trials, gallery = trials_of(features, "vsp"), Gallery(features["gallery"])
    for views, top in scored_lists(
        trials, Contender(features, METHODS[method]).compare(), people=20
    ):
        query = features["query"][views]
        search = Search(gallery, query, method, exclude_cameras=query.camera.tolist())
        assert [hit.row for hit in search.rank(top=10)] == top.tolist()


@pytest.mark.parametrize("rerank", [False, True])
def test_cmcs_strips_show_the_lists_that_were_scored(rerank):
    arrays = feature_arrays(people=40, noise=1.2)
    features = FeatureSet.from_arrays(arrays)
    query, gallery = features["query"], features["gallery"]
    compare = Contender(features, METHODS["single"], rerank).compare()
    strips = list(scored_lists(trials_of(features, "cmc"), compare, people=len(query)))
    right = np.array([gallery.person[top] == query.person[views] for views, top in strips])
    (row,) = score(arrays, ["cmc"], rerank=rerank)["rows"]
    np.testing.assert_allclose(100 * (right.cumsum(1) > 0).mean(0), row["cmc"][:10], atol=1e-3)
    assert any((gallery.camera[top] == query.camera[views]).any() for views, top in strips)
