import dataclasses

import jax
import numpy as np
import oracles
import pytest
from conftest import feature_arrays

from reid_jax import FeatureSet
from reid_jax.data.feeds import Feed
from reid_jax.models.fusion import GruFusion
from reid_jax.retrieval.gru import Gru
from reid_jax.training.fusion import FusionSettings, FusionTask, GruVariant
from reid_jax.training.trainer import Trainer
from reid_jax.workdir.model_files import StoredModel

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
