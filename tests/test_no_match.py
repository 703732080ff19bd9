import dataclasses

import numpy as np
import pytest
from conftest import cli, feature_arrays

from reid_jax import FeatureSet, Gallery, Run, Search
from reid_jax.matching.methods import Method

PRESENT = 60


@pytest.fixture(scope="module")
def site():
    """Features of 400 people, of whom the first PRESENT are in the gallery."""
    features = FeatureSet.from_arrays(feature_arrays(people=400, seen=1, noise=0.6))
    present = features["gallery"].person.astype(int) < PRESENT
    return FeatureSet({**features.splits, "gallery": features["gallery"][present]})


def matches(gallery, site, method="", views=1, timed=False, camera=None):
    """Return the shares of strangers and of present people who match."""
    query = site["query"] if timed else dataclasses.replace(site["query"], time=None)
    found = [
        Search(gallery, query[query.person == str(person)][:views], method).rank(camera, 1)[0].match
        for person in range(400)
    ]
    return np.mean(found[PRESENT:]), np.mean(found[:PRESENT])


@pytest.mark.parametrize("options", [{}, {"views": 3}, {"method": "mean"}, {"camera": "2"}])
def test_strangers_match_at_the_chosen_rate(site, options):
    gallery = Gallery(site["gallery"], held_out=site["train"], false_match_rate=0.2)
    strangers, present = matches(gallery, site, **options)
    assert strangers == pytest.approx(0.2, abs=0.07) and present > 0.6


@pytest.mark.parametrize("timed", [False, True])
def test_the_threshold_follows_the_querys_time_and_not_the_impostors_day(site, timed):
    train, rates = site["train"], []
    for shift in (0, -86_400):
        impostors = dataclasses.replace(train, time=train.time + shift)
        gallery = Gallery(site["gallery"], train=train, held_out=impostors, false_match_rate=0.2)
        rates.append(matches(gallery, site, "adaptive_time", timed=timed))
    assert rates[0] == rates[1]
    assert 0.08 < rates[0][0] < 0.27 and rates[0][1] > (0.9 if timed else 0.6)


def test_a_narrower_search_has_a_looser_threshold(site):
    gallery, query = Gallery(site["gallery"], held_out=site["train"]), site["query"][:1]
    narrowings = {}, {"before": 2500}, {"before": 2500, "exclude_cameras": ["0", "1"]}
    thresholds = [Search(gallery, query, **narrowing).threshold() for narrowing in narrowings]
    assert thresholds[0] < thresholds[1] < thresholds[2]


def test_one_cameras_threshold_allows_for_a_strangers_links_from_the_others(site, monkeypatch):
    """Each impostor has a look-alike in one camera, whom their own crops would draw nearer."""
    train = site["train"][(site["train"].person.astype(int) < 40) & (site["train"].camera != "2")]
    twins = train[np.unique(train.person, return_index=True)[1]]
    noise = np.random.default_rng(0).normal(0, 0.6, twins.features.shape)
    twins = dataclasses.replace(
        twins, features=twins.features + noise, camera=np.full(40, "2"), person=None
    )

    def gallery_of():
        return Gallery(site["gallery"] + twins, held_out=train, false_match_rate=0.3)

    def threshold():
        return Search(gallery_of(), site["query"][:1]).threshold("2")

    linked, search = threshold(), Search(gallery_of(), site["query"][:1])
    search.confirm(0)
    assert search.threshold("2") < Search(search.gallery, search.views).threshold("2")
    monkeypatch.setattr(Method, "links_cameras", False)
    assert linked < 0.97 * threshold()


@pytest.mark.parametrize("exact", [True, False])
def test_ten_people_always_give_a_verdict_and_nine_never(site, exact):
    train = site["train"][np.unique(site["train"].person, return_index=True)[1]]
    for people, verdicts in ((10, {True, False}), (9, {None})):
        gallery = Gallery(site["gallery"], held_out=train[:people], exact=exact)
        search = Search(gallery, site["gallery"][:1] + site["gallery"][:1], "mean")
        assert {hit.match for hit in search.rank(top=100)} == verdicts


def test_few_impostors_do_not_let_more_strangers_through(site):
    train, query, rates = site["train"], site["query"], []
    strangers = query[query.person.astype(int) >= PRESENT]
    for first in range(0, 400, 10):
        ten = train[np.isin(train.person, np.arange(first, first + 10).astype(str))]
        gallery = Gallery(site["gallery"], held_out=ten)
        fuse = gallery.rankers.ranker("unit_mean").compare(strangers)
        threshold = Search(gallery, strangers[:1], "unit_mean").threshold()
        rates.append((fuse(np.arange(len(strangers))[:, None], None).min(1) <= threshold).mean())
    assert 0.03 < np.mean(rates) < 0.065


def test_held_out_people_who_are_in_the_gallery_do_not_calibrate_it(site):
    train = site["train"][site["train"].person.astype(int) < 20]
    gallery = Gallery(site["gallery"] + train[train.person == "3"][:1], held_out=train)
    # The gallery's own people have these names too, but other looks.
    assert set(gallery.thresholds().impostors.crops.person) == set(train.person) - {"3"}
    first = np.unique(train.person, return_index=True)[1][:5]
    gallery = Gallery(
        site["gallery"][site["gallery"].person.astype(int) >= 20] + train[first],
        held_out=train[np.delete(np.arange(len(train)), first)],
    )
    assert not set(gallery.thresholds().impostors.crops.person) & set(train.person[first])


def test_a_query_with_more_cameras_than_the_impostors_is_judged_more_strictly(site):
    train = site["train"][np.unique(site["train"].person, return_index=True)[1]]
    gallery, views = Gallery(site["gallery"], held_out=train), site["query"].features
    one, two, four = (Search(gallery, views[:count]).threshold() for count in (1, 2, 4))
    assert one > two > four


def test_a_run_and_its_export_calibrate_on_the_people_it_never_saw(run, people, tmp_path):
    cli("embed", people, "--model", run, "--out", tmp_path / "f.npz")
    cli("export", run, "--out", tmp_path / "export")
    unseen = set(Run.load(run).gallery().held_out.person)
    for model in (run, tmp_path / "export"):
        assert set(Run.load(model).gallery(tmp_path / "f.npz").held_out.person) == unseen
    (tmp_path / "export/trained_on.npy").unlink()  # As an imported checkpoint, which cannot say.
    assert set(Run.load(tmp_path / "export").gallery(tmp_path / "f.npz").held_out.person) > unseen


def test_no_threshold_is_borrowed_from_the_training_site(run):
    model = Run.load(run)
    own = model.features()
    gallery = model.gallery(FeatureSet({"gallery": own["gallery"]}, model=own.model))
    assert Search(gallery, own["query"][:1]).rank()[0].match is None
