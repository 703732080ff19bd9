"""Study mode: its arms, its blindness, and its figures against a worked calculation."""

import types

import numpy as np
import pytest
from consoles import TOKEN, act, body, client_of, decide, described, exported, look, send, start

from reid_jax.console import study, study_report
from reid_jax.console.record import Record
from reid_jax.features import Crops
from reid_jax.report.sections import Table
from reid_jax.retrieval.log import is_correct
from reid_jax.retrieval.site import open_site


@pytest.fixture(scope="module")
def site(run):
    return open_site(run, None)


@pytest.fixture
def console(site, tmp_path):
    return lambda **options: client_of(site, tmp_path / "log.sqlite", **{"study": True} | options)


def arms(client):
    return [search["method"] for search in client.service.log.studied()]


def test_a_scripted_study_gives_the_figures_worked_by_hand(console, site, monkeypatch):
    now, client = [0.0], console(method="mean")
    monkeypatch.setattr("reid_jax.retrieval.log.time", types.SimpleNamespace(time=lambda: now[0]))
    monkeypatch.setattr(study.random, "sample", lambda both, count: both)  # Fusion wins each lot.
    crops, ids = site.gallery.crops, site.gallery.ids
    is_sought = crops.person == site.queries.person[0]

    def script(*steps):
        """Each step is the seconds that pass, an action, and for a crop its rank on the screen."""
        state, unused = start(client), set(ids)
        for seconds, kind, *rank in steps:
            now[0] += seconds
            fields = {}
            if rank:
                fits = (is_sought == (kind == "confirm")) & (crops.camera == camera(state))
                fields = {"id": min(unused & set(ids[fits])), "rank": rank[0]}
                unused.remove(fields["id"])
            state = act(client, state, "confirm" if kind == "wrong" else kind, **fields)

    def camera(state):
        return state["place"]["camera"]

    # mean. Step 1 takes 5 × 1 + 3 = 8 s, and its list is 6 long. Step 2 takes 2 + 4 = 6 s around
    # a pause, and rejecting rank 9 does not lengthen a list of 2.
    script(
        *[(1, "reject", 1)] * 5,
        (3, "confirm", 1),
        (2, "pause"),
        (1, "active"),
        (30, "look"),
        (0, "reject", 9),
        (4, "confirm", 2),
    )
    script((20, "reject", 1))  # No fusion, abandoned, so the next search has no fusion either.
    # No fusion. Step 1 takes 10 + 6 = 16 s around a silence. Step 2 is wrong.
    script((10, "active"), (600, "active"), (6, "confirm", 4), (1, "wrong", 1))
    # mean. A slip that is undone costs its time: 1 + 1 + 2 = 4 s.
    script((1, "wrong", 1), (1, "undo"), (2, "confirm", 2))
    # No fusion. The 7 s in a camera that is marked "not here" belong to no step.
    script((8, "confirm", 10), (7, "absent"), (15, "confirm", 5))
    client = console(method="max")  # A restart.
    script((9, "confirm", 3))

    assert arms(client) == ["mean", "single", "single", "mean", "single", "max"]
    pairs = study_report.comparisons(client.service.log)
    overall, by_step, ratio, lengths, other, *_ = study_report.sections(pairs)
    assert overall.rows == [
        ["mean", 2, 0, 3, "100.0", "6.0", "3.3"],  # (8 + 6 + 4) / 3 s, and (6 + 2 + 2) / 3.
        ["no fusion", 2, 1, 4, "75.0", "13.0", "6.3"],  # (16 + 8 + 15) / 3 s, and (4 + 10 + 5) / 3.
    ]
    assert by_step.rows == [
        ["mean", 1, 2, "100.0", "6.0", "4.0"],
        ["mean", 2, 1, "100.0", "6.0", "2.0"],
        ["no fusion", 1, 2, "100.0", "12.0", "7.0"],
        ["no fusion", 2, 2, "50.0", "15.0", "5.0"],
    ]
    assert ratio.lines["mean"].y == [6 / 12, 6 / 15]
    assert [line.y for line in lengths.lines.values()] == [[4, 2], [7, 5]]
    assert isinstance(other, Table) and other.rows[0] == ["max", 1, 0, 1, "100.0", "9.0", "3.0"]
    finding = "took 6.0 seconds, against 13.0 with no fusion (2 and 2 searches, 100% and 75% right)"
    assert finding in client.get("/study").text


def test_rejects_count_after_another_camera_and_a_crop_with_no_label_is_wrong(console):
    client = console()
    state = start(client)
    first = state["place"]["camera"]
    for _ in range(5):
        state = decide(client, state, "reject")
    other = next(c for c in client.service.snapshot.gallery.cameras if c != first)
    decide(client, look(client, state, camera=other), "confirm", 2)
    decide(client, described(client, 1, camera=first), "confirm")
    assert [step.list_length for step in study.steps(Record(client.service.log, 1))] == [2, 6]
    crops = Crops(np.zeros((2, 1)), np.array(["a", "a"]), np.array(["7", ""]))
    assert [is_correct("confirm", "7", crops, row) for row in (0, 1)] == [True, False]
    assert is_correct("confirm", None, crops, 0) is None


def test_a_participant_cannot_see_anothers_answers(console):
    client = console()
    theirs = decide(client, start(client, operator="first"), "confirm", operator="first")
    start(client, operator="second")
    listed = body(client.get("/api/searches?operator=second"))["searches"]
    assert [search["id"] for search in listed] == [2]
    assert body(client.get("/api/overview"))["recent"] == []
    assert "their own" in send(client, theirs, "look", operator="second").json()["detail"]


def test_each_operators_arms_stay_balanced_in_no_fixed_order(console):
    study.random.seed(0)
    client = console(method="mean")
    for operator in ("desk", "gate") * 16:
        act(client, start(client, operator=operator), "absent", operator=operator)
    for own in (arms(client)[::2], arms(client)[1::2]):
        assert set(zip(own[::2], own[1::2])) == {("mean", "single"), ("single", "mean")}


def test_a_participant_sees_no_name_and_no_arm(console):
    decide(ordinary := console(study=False), start(ordinary), "confirm")
    client = console()
    assert "first needs a confirmation" in client.get("/study").text
    state = decide(client, start(client), "confirm")
    assert "image/svg" not in client.get("/study").text  # One arm gives nothing to plot.
    shown = [f"/api/crops/{state['hits'][0]['id']}", "/api/queries", "/api/searches"]
    for number in (1, 2):
        shown += [f"/api/searches/{number}{end}" for end in ("", "/export", "/export?format=json")]
    for path in shown:
        reply = client.get(path)
        assert reply.status_code == 200
        assert not any(word in reply.text for word in ("walker_", "adaptive", "single"))
    assert not any(hit["distance"] for hit in state["hits"])
    assert send(client, state, "method", method="mean").status_code == 400
    assert client.delete(f"/api/searches/2?at={state['at']}").status_code == 400
    assert not any(described(client, n, everywhere=True)["place"]["everywhere"] for n in (1, 2))
    del client.headers["Authorization"]
    client.get(f"/?token={TOKEN}")
    assert client.get("/study").status_code == 403
    picture = client.get("/api/searches/2/picture").content
    assert client.post("/api/search", files={"images": picture}).status_code == 403
    assert client.get(f"/study?token={TOKEN}").status_code == 200
    assert "walker_" in str(exported(console(study=False), 2))  # For the experimenter, afterwards.
