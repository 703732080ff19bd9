import dataclasses
import itertools

import jax
import numpy as np
import oracles
import pytest
from conftest import cli, feature_arrays, results_of, rows_by_key

from reid_jax import FeatureSet, files
from reid_jax.data.feeds import Feed
from reid_jax.experiments.config import recipe_config
from reid_jax.experiments.recipes import RECIPES
from reid_jax.features import unit_length
from reid_jax.matching.methods import METHODS
from reid_jax.models.fusion import CORRECTION_GAIN, WHITENING_GAIN, GruFusion
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fit import Collapsed, Loop, fit
from reid_jax.training.fusion import FusionSettings, FusionTask, GruVariant
from reid_jax.training.fusion_validation import TOO_FEW, FusionValidation, split_people
from reid_jax.training.residual_fusion import KEPT, ResidualFusionTask, fitted_input
from reid_jax.training.trainer import Trainer
from reid_jax.workdir.model_files import StoredModel
from reid_jax.workdir.stages import Stage

rng = np.random.default_rng(0)
MODEL = GruFusion(8)
SETTINGS = FusionSettings(width=8, batch_size=8, learning_rate=1e-2, m_weight=0.5)


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), np.zeros((1, 2, 16)))
    return jax.tree.map(lambda leaf: 0.4 * rng.normal(size=leaf.shape).astype("f4"), shapes)


@pytest.fixture(scope="module")
def gru(variables):
    scaling = {"centre": np.zeros(16), "scale": np.array(1.0)}
    return Gru(
        StoredModel("fusion", {"width": 8, "unit_length": False}, {**variables, "input": scaling})
    )


def equation_7(params, views):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    w_rx, w_zx, w_hx = np.split(params["from_input"]["kernel"], 3, axis=1)
    b_r, b_z, b_h = np.split(params["from_input"]["bias"], 3)
    w_rh, w_zh = np.split(params["to_gates"], 2, axis=1)
    embedded = views @ params["embedding"]["kernel"] + params["embedding"]["bias"]
    h, states = np.zeros(8), []
    for t in range(len(views)):
        x = embedded[: t + 1].mean(0)
        r, z = sigmoid(x @ w_rx + h @ w_rh + b_r), sigmoid(x @ w_zx + h @ w_zh + b_z)
        s = np.tanh(x @ w_hx + (h * r) @ params["to_candidate"] + b_h)
        h = (1 - z) * h + z * s
        states.append(h)
    return np.array(states)


def test_the_scan_equals_equation_7(variables):
    views = rng.normal(size=(3, 5, 16))
    expected = [equation_7(variables["params"], sequence) for sequence in views]
    np.testing.assert_allclose(MODEL.apply(variables, views), expected, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 600])
def test_the_online_update_equals_the_scan(variables, gru, batch):
    views = rng.normal(size=(batch, 5, 16))
    online = np.stack(list(gru.steps(views.swapaxes(0, 1))), axis=1)
    np.testing.assert_allclose(online, MODEL.apply(variables, views), atol=1e-5)


@pytest.mark.parametrize("repeat", [True, False])
def test_the_gallery_is_repeated_as_often_as_there_are_views(variables, gru, repeat):
    features = FeatureSet.from_arrays(feature_arrays(people=4))
    query, gallery = features["query"], features["gallery"]
    fuse = gru.method(repeat).fusion(gallery).compare(query, slice(None))
    for k in (3, 1):
        fused = equation_7(variables["params"], query.features[:k])[-1:]
        times = k if repeat else 1
        repeated = [equation_7(variables["params"], [g] * times)[-1] for g in gallery.features]
        expected = oracles.distances(fused, np.array(repeated))
        np.testing.assert_allclose(fuse(np.arange(k)[None], None), expected, atol=1e-4)


def task_of(*variants):
    return FusionTask(variants, FeatureSet.from_arrays(feature_arrays(seen=0.6))["train"])


def test_padding_changes_neither_the_loss_nor_its_gradient():
    task = task_of(GruVariant(SETTINGS, 0))
    variables, batch = task.initial_variables(None), task.sample(0)
    items = task.source.read(batch["rows"])
    spoiled = items.copy()
    spoiled[:, :, 1:][~batch["mask"]] = 1e3
    assert not batch["mask"].all()
    loss = jax.jit(jax.value_and_grad(lambda v, x: task.loss(v, {**batch, "items": x}, None, 0)[0]))
    jax.tree.map(np.testing.assert_allclose, loss(variables, items), loss(variables, spoiled))


def train(*variants):
    task = task_of(*variants)
    trainer, feed = Trainer(task), Feed("resident", task.source, task.sample, 60)
    state, logs = trainer.advance(trainer.initial_state(), feed.table, next(feed.chunks([0])), 60)
    assert logs["loss"][-10:].mean() < logs["loss"][:10].mean()
    return task.trained(jax.device_get(state.variables))


def test_a_member_of_a_sweep_ends_as_it_would_alone():
    other = GruVariant(dataclasses.replace(SETTINGS, m_weight=2.0, camera_order=tuple("3210")), 1)
    together, (alone,) = train(GruVariant(SETTINGS, 0), other), train(other)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), together[1], alone)


def test_the_papers_schedule_is_equation_8():
    decay = [float(FusionSettings().decay(step)) for step in (0, 15_000, 20_000, 25_000, 40_000)]
    assert decay == pytest.approx([1, 1, 0.001**0.5, 0.001, 0.001])


def test_a_gru_that_collapses_stops(tmp_path):
    crops = FeatureSet.from_arrays(feature_arrays())["train"]
    # Features this far from the origin saturate every gate.
    settings = dataclasses.replace(SETTINGS, standardise=False, steps=60)
    task = FusionTask([GruVariant(settings, 0)], crops.with_features(crops.features + 1e5))
    with pytest.raises(Collapsed, match="The fusion has collapsed"):
        fit(task, Stage(files.absolute(tmp_path), "fusion", {}), Loop())


RESIDUAL = FusionSettings(residual=True, width=8, batch_size=8, steps=400, learning_rate=1e-3)


def with_nuisance(people=40):
    """Return a feature file's arrays, in which three directions say nothing of the person."""
    arrays, noise = feature_arrays(people=people, noise=0.5, seen=0.9), np.random.default_rng(1)
    for split in ("train", "query", "gallery"):
        features = arrays[f"{split}_features"]
        features[:, :3] += 3 * noise.normal(size=(len(features), 3))
    return arrays


def residual_task(*variants):
    crops = FeatureSet.from_arrays(with_nuisance())["train"]
    return ResidualFusionTask(variants or [GruVariant(RESIDUAL, 0)], *split_people(crops, None))


def test_the_residual_gru_equals_a_plain_loop_in_training_and_online(monkeypatch):
    monkeypatch.setattr("reid_jax.training.residual_fusion.MAX_AXES", 12)
    task = residual_task()
    (stored,) = task.trained(task.initial_variables(None))
    params = jax.tree.map(lambda x: 0.1 * rng.normal(size=x.shape), stored.variables["params"])
    variables, fitted = {**stored.variables, "params": params}, stored.variables["input"]
    views, expected = 5 * rng.normal(size=(3, 4, 16)), np.zeros((3, 4, 16))
    for row, step in np.ndindex(3, 4):
        units = np.array([view / np.linalg.norm(view) for view in views[row, : step + 1]])
        standard = (units - fitted["centre"]) @ fitted["axes"] / fitted["scale"]
        both = np.concatenate([standard.mean(0), equation_7(params["gru"], standard)[-1]])
        correction = both @ params["readout"]["kernel"] + params["readout"]["bias"]
        correction += WHITENING_GAIN * params["whitening"] * standard.mean(0) @ fitted["whiten"]
        fused = units.mean(0) + CORRECTION_GAIN * fitted["scale"] * fitted["axes"] @ correction
        expected[row, step] = fused / np.linalg.norm(fused)
    np.testing.assert_allclose(task.model.apply(variables, unit_length(views)), expected, atol=1e-5)
    online = Gru(dataclasses.replace(stored, variables=variables)).steps(views.swapaxes(0, 1))
    np.testing.assert_allclose(np.stack(list(online), axis=1), expected, atol=1e-5)


@pytest.mark.parametrize("width", [16, 600])  # The second has more columns than crops.
def test_before_training_the_residual_gru_ranks_as_unit_mean(width):
    features = FeatureSet.from_arrays(feature_arrays(people=6, width=width))
    task = ResidualFusionTask([GruVariant(RESIDUAL, 0)], features["train"], None)
    gru = Gru(task.trained(task.initial_variables(None))[0])
    query, gallery = features["query"], features["gallery"]
    fuse = gru.method().fusion(gallery).compare(query, slice(None))
    for k in (1, 3):
        mean = np.mean([view / np.linalg.norm(view) for view in query.features[:k]], axis=0)
        plain = [np.linalg.norm(mean - crop / np.linalg.norm(crop)) for crop in gallery.features]
        assert fuse(np.arange(k)[None], None)[0].argsort().tolist() == np.argsort(plain).tolist()


def test_whitening_evens_out_how_a_person_varies_on_the_leading_axes(monkeypatch):
    monkeypatch.setattr("reid_jax.training.residual_fusion.MAX_AXES", 8)
    crops = FeatureSet.from_arrays(with_nuisance())["train"]

    def unevenness(features):
        people = [features[crops.people == person] for person in set(crops.people)]
        variances = np.linalg.eigvalsh(np.cov(np.vstack([x - x.mean(0) for x in people]).T))
        return variances[-1] / variances[-8]

    fitted = fitted_input(crops)
    whitened = crops.features @ fitted["axes"] @ fitted["whiten"]
    assert whitened.shape[1] == 8 and unevenness(whitened) < 2 < 20 < unevenness(crops.features)
    alike = fitted_input(crops.with_features(np.ones_like(crops.features)))
    assert all(np.isfinite(array).all() for array in alike.values())


def test_unseen_people_validate_if_they_are_enough_and_are_never_trained_on():
    crops = FeatureSet.from_arrays(feature_arrays(people=40, seen=1))["train"]

    def counts(seen, unseen):
        number = crops.people.astype(int)
        parts = split_people(crops[number < seen], crops[number >= 40 - unseen] or None)
        trained, judges = (set(part.people.astype(int)) if part else set() for part in parts)
        assert not trained & judges and max(trained) < seen
        return len(trained), len(judges)

    assert [counts(25, 12), counts(25, 9), counts(19, 0)] == [(25, 12), (15, 10), (19, 0)]
    assert split_people(crops[crops.camera == "0"], None)[1] is None


def test_validation_searches_one_camera_with_views_from_the_others():
    crops = FeatureSet.from_arrays(feature_arrays(noise=0.01, seen=1))["train"]
    assert FusionValidation(crops).mean_ap(METHODS["unit_mean"]) == pytest.approx(100)
    # Now a person looks the same within a camera, and like nobody in any other.
    looks = rng.normal(size=(20, 4, 16))[crops.people.astype(int), crops.camera.astype(int)]
    assert FusionValidation(crops.with_features(looks)).mean_ap(METHODS["unit_mean"]) < 30


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([40, 45, 49], 0), ([55, 60, 58, 57, 56], 2), ([60, 50, 61, 50, 50, 50], 3), ([50.5] * 3, 0)],
    ids=["only losses", "a peak", "a later peak", "a gain within luck"],
)
def test_the_best_clear_gain_is_kept_until_patience_ends(monkeypatch, scores, kept):
    scripted = iter([50, *scores])
    monkeypatch.setattr(FusionValidation, "mean_ap", lambda *_: next(scripted))
    task = residual_task(GruVariant(dataclasses.replace(RESIDUAL, patience=3), 0))
    variables = task.initial_variables(None)
    for step in range(1, len(scores) + 1):
        params = {**variables["params"], "whitening": np.float32([step])}
        variables, _, stop = task.validate({**variables, "params": params}, step)
        assert stop == (step == len(scores))
    assert task.trained(variables)[0].variables["params"]["whitening"] == kept


def test_a_residual_member_of_a_sweep_stops_as_it_would_alone(monkeypatch):
    scripted = iter([50, 40, 60, 70, 60])  # The start; then both members; then the second alone.
    monkeypatch.setattr(FusionValidation, "mean_ap", lambda *_: next(scripted))
    settings = dataclasses.replace(RESIDUAL, patience=1)
    task = residual_task(GruVariant(settings, 0), GruVariant(settings, 1))
    variables = task.initial_variables(None)
    for step in (1, 2, 3):
        variables, _, stop = task.validate(variables, step)
        assert stop == (step == 3)
    assert [kept["step"] for kept in variables[KEPT]] == [0, 2]


def test_the_residual_gru_beats_unit_mean_stops_early_and_resumes_exactly(tmp_path, monkeypatch):
    task = residual_task()
    trainer = Trainer(task)
    monkeypatch.setattr("reid_jax.training.fit.Trainer", lambda *_: trainer)  # Compile once.
    unbroken, stage = (Stage(files.absolute(tmp_path), name, {}) for name in "ab")
    variables, steps = fit(task, unbroken, Loop())
    test = FusionValidation(FeatureSet.from_arrays(with_nuisance())["gallery"])
    gru = Gru(task.trained(variables)[0])
    assert test.mean_ap(gru.method()) > test.mean_ap(METHODS["unit_mean"]) + 10
    assert steps == variables[KEPT][0]["step"] + RESIDUAL.patience * task.validate_every

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        asked = itertools.count(1)  # It is preempted after a validation.
        patch.setattr("reid_jax.devices.on_any_host", lambda *_: (next(asked) == 3, False))
        fit(task, stage, Loop())
    resumed, rest = fit(task, stage, Loop())
    assert 0 < rest < steps
    jax.tree.map(np.testing.assert_array_equal, resumed, variables)


def test_with_too_few_people_the_residual_gru_stays_unit_mean_and_says_so(tmp_path):
    np.savez(tmp_path / "features.npz", **with_nuisance(people=12))
    flags = [f"--config.data.features={tmp_path}/features.npz", "--config.fusion.width=8"]
    flags += ["--config.eval.methods=unit_mean,gru_mloss", "--workdir", tmp_path]
    cli("run", "fsp:features", *flags)
    results = results_of(tmp_path)
    rows = rows_by_key(results["rows"])
    assert TOO_FEW in results["meta"]["notes"]
    for k in (1, 3):
        assert rows["fsp", "gru_mloss", k]["cmc"] == rows["fsp", "unit_mean", k]["cmc"]


def test_the_papers_recipes_and_every_study_keep_the_papers_gru():
    def papers(experiment):
        return {name for name in RECIPES if not recipe_config(experiment, name).fusion.residual}

    assert papers("fsp") == {"paper", "alexnet"} and papers("studies") == set(RECIPES)
