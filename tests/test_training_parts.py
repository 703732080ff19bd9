"""Heads, losses, optimisers and the fit loop, each against a plain version."""

import dataclasses
import math
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import QUICK, cli, refusal, results_of, scalars

from reid_jax import Run, UserError, components, files
from reid_jax.data import pedestrians, transforms
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.samplers import IdentityEpochs
from reid_jax.experiments.config import recipe_config
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.heads import HEADS
from reid_jax.models.parts import apply_part
from reid_jax.models.poolings import GeM
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.backbone_settings import BackboneSettings
from reid_jax.training.fit import PREEMPTED, Loop, fit
from reid_jax.training.objective import Objective
from reid_jax.training.trainer import Trainer
from reid_jax.workdir.stages import Stage

rng = np.random.default_rng(0)
PERSON, POOLED = np.repeat(np.arange(3), 2), rng.normal(size=(6, 5)).astype(np.float32)


def assert_equal_in_value_and_gradient(ours, plain, x):
    """`plain` takes float64, and the point at which any constant of its paper is held."""
    value, gradient = jax.jit(jax.value_and_grad(ours))(x)
    x = x.astype(float)
    expected = np.zeros(x.shape)
    for at in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[at] = 1e-6
        expected[at] = (plain(x + step, x) - plain(x - step, x)) / 2e-6
    assert value == pytest.approx(plain(x, x), rel=1e-4)
    np.testing.assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())


def cosface(cos, fixed, s, m):  # Wang et al., equation 4.
    return s * (cos - m), s * cos


def arcface(cos, fixed, s, m):  # Deng et al., equation 3.
    return s * math.cos(math.acos(cos) + m), s * cos


def circle(cos, fixed, s, m):  # Sun et al., equations 5 and 6.
    return s * max(1 + m - fixed, 0) * (cos - (1 - m)), s * max(fixed + m, 0) * (cos - m)


class Head(nn.Module):
    text: str

    @nn.compact
    def __call__(self, pooled):
        offered = {"train": True, "person": PERSON, "classes": 3, "width": 4}
        return apply_part(components.find("head", self.text, HEADS), "head", pooled, **offered)


def normalised(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


@pytest.mark.parametrize("paper", [cosface, arcface, circle])
def test_a_margin_head_equals_its_papers_loss(paper):
    head = Head(f"{paper.__name__}(scale=8, margin=0.3)")
    variables = head.init(jax.random.key(0), POOLED)
    weights = np.array(variables["params"]["classifier"]["kernel"], float).T

    def ours(x):
        logits = head.apply(variables, x, mutable="batch_stats")[0][1]
        return -jax.nn.log_softmax(logits)[np.arange(6), PERSON].sum()

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def plain(x, held):
        total = 0
        for own, fixed, person in zip(normalised(x), normalised(held), PERSON):
            each = [paper(cosine(own, w), cosine(fixed, w), 8, 0.3) for w in weights]
            others = sum(math.exp(wrong) for j, (_, wrong) in enumerate(each) if j != person)
            total += math.log(1 + others / math.exp(each[person][0]))
        return total

    assert_equal_in_value_and_gradient(ours, plain, POOLED)


@pytest.mark.parametrize("name", ["plain", "neck", "bn", "dense", "fc_bn", "fc512"])
def test_a_plain_head_equals_its_layers(name):
    variables, weights = Head(name).init(jax.random.key(0), POOLED), rng.normal(size=(6, 5))
    kernels = [np.array(x, float) for x in jax.tree.leaves(variables) if x.ndim == 2]

    def ours(x):
        feature = Head(name).apply(variables, x, mutable="batch_stats")[0]
        return (feature * weights[:, : feature.shape[1]]).sum()

    def plain(x, _):
        x = x @ kernels[0] if name in ("dense", "fc_bn", "fc512") else x
        x = x if name in ("plain", "dense") else normalised(x)
        return ((np.maximum(x, 0) if name == "fc512" else x) * weights[:, : x.shape[1]]).sum()

    assert_equal_in_value_and_gradient(ours, plain, POOLED)


def test_gem_equals_its_equation():
    maps = rng.uniform(0.1, 2, (1, 2, 2, 3))
    variables = GeM(2.5).init(jax.random.key(0), maps)
    assert_equal_in_value_and_gradient(
        lambda x: GeM().apply(variables, x).sum(),
        lambda x, _: sum((x[..., c] ** 2.5).mean() ** (1 / 2.5) for c in range(3)),
        maps,
    )


@pytest.mark.parametrize("triplet", ["soft", "hinge"])
def test_the_losses_add_up_to_their_equations(triplet):
    settings = BackboneSettings(triplet=triplet, margin=0.7 if triplet == "hinge" else 0.3)
    objective = Objective(("identity(weight=2)", "triplet", "centre(weight=0.1, rate=0.4)"))
    offered = {"person": PERSON, "feature": None, "settings": settings, "classes": 5}
    variables = objective.init(jax.random.key(0), logits=POOLED, pooled=POOLED, **offered)
    centres = np.array(variables["memory"]["centre"]["centres"], float)

    def ours(x):
        return objective.apply(variables, logits=x, pooled=x, **offered, mutable="memory")

    def plain(x, _):
        total = 0
        for own, person in zip(x, PERSON):
            logs = own - np.log(np.exp(own).sum())
            total -= 2 * (0.9 * logs[person] + 0.1 * logs.mean())
            apart = np.linalg.norm(x - own, axis=1)
            gap = apart[person == PERSON].max() - apart[person != PERSON].min()
            total += max(gap + 0.7, 0) if triplet == "hinge" else math.log(1 + math.exp(gap))
            total += 0.1 * ((own - centres[person]) ** 2).sum()
        return total / 6

    assert_equal_in_value_and_gradient(lambda x: ours(x)[0][0], plain, POOLED)
    moved = centres.copy()
    for own, person in zip(POOLED, PERSON):
        moved[person] -= 0.4 * 2 * (centres[person] - own) / 6
    np.testing.assert_allclose(ours(POOLED)[1]["memory"]["centre"]["centres"], moved, atol=1e-5)


def test_bots_rate_is_its_sources_at_every_step():
    settings = recipe_config("cmc", "bot").on_these_devices().backbone.sized(183)
    expected = [
        3.5e-4 * min(0.01 + 0.99 * epoch / 10, 1) * 0.1 ** ((epoch >= 40) + (epoch >= 70))
        for epoch in range(1, 121)
    ]
    rates = jax.vmap(settings.rate)(np.arange(settings.steps))
    np.testing.assert_allclose(rates, np.repeat(expected, 183), rtol=1e-5)


@pytest.mark.parametrize("schedule", ["paper", "constant(warmup_steps=800)", "step(after=(40,))"])
def test_replicas_follow_the_same_schedule_in_fewer_steps(schedule):
    one = BackboneSettings(schedule=schedule, warmup=0.1)
    one, four = (dataclasses.replace(one, replicas=n).sized(400) for n in (1, 4))
    steps = np.arange(0, four.steps, 50)
    shares = jax.vmap(four.decay)(steps)
    np.testing.assert_allclose(shares, jax.vmap(one.decay)(4 * steps), atol=5e-3)
    assert np.ptp(shares) > 0.8 and four.learning_rate == 2 * one.learning_rate


def test_a_cosine_may_hold_before_it_falls():
    settings = BackboneSettings(
        steps=100, warmup=0.1, schedule="cosine(start=0.5, hold=0.6, end=0)"
    )
    shares = [float(settings.decay(step)) for step in (0, 5, 10, 59, 60, 80, 100)]
    assert shares == pytest.approx([0.5, 0.75, 1, 1, 1, 0.5, 0], abs=1e-6)


def test_sgd_with_clipping_decay_part_rates_and_thawing_equals_a_plain_loop():
    settings = BackboneSettings(
        optimiser="sgd(momentum=0.5)",
        steps=4,
        learning_rate=0.1,
        schedule="constant",
        clip_norm=1,
        l2=0.2,
        weight_decay=0.3,
        part_rates=("bias=2", "trunk=0.5"),
        frozen="trunk.a",
        frozen_until=0.5,
    )
    params = {"trunk": {"a": jnp.ones((1, 1)), "ab": jnp.ones((1, 1)), "bias": jnp.ones(1)}}
    optimiser = settings.transformation()
    state, expected, velocity = optimiser.init(params), np.ones(3), np.zeros(3)
    for step, gradient in enumerate(rng.normal(size=(4, 3))):
        own = {"trunk": {k: v * 0 + g for (k, v), g in zip(params["trunk"].items(), gradient)}}
        updates, state = optimiser.update(own, state, params)
        params = jax.tree.map(jnp.add, params, updates)
        kernels = expected * [1, 1, 0]
        velocity = 0.5 * velocity + gradient / max(np.linalg.norm(gradient), 1) + 0.2 * kernels
        expected -= 0.1 * (velocity + 0.3 * kernels) * [0.5 * (step >= 2), 0.5, 1]
        np.testing.assert_allclose([x.item() for x in jax.tree.leaves(params)], expected, 1e-5)


def test_an_epoch_deals_each_image_at_most_once_in_hands_of_one_person():
    person = np.repeat(np.arange(12), [2, 4, 4, 5, 8, 9, 12, 4, 4, 7, 16, 4])
    sample = IdentityEpochs(person, 3, 4, 0)
    late = sample(40)["rows"]
    hands = np.array([sample(step)["rows"] for step in range(4)]).reshape(4, 3, 4)
    assert (person[hands] == person[hands[..., :1]]).all()
    assert all(len(set(batch)) == 3 for batch in person[hands[..., 0]])
    assert np.bincount(hands[person[hands] > 0]).max() == 1
    again = IdentityEpochs(person, 3, 4, 0)
    assert (np.array([again(step)["rows"] for step in range(41)])[-1] == late).all()


def test_erasing_covers_one_rectangle_of_the_stated_area_as_often_as_stated():
    keys = jax.random.split(jax.random.key(0), 1000)
    erased = jax.vmap(lambda k: transforms.random_erasing(k, jnp.zeros((64, 32, 3)), 0.3))(keys)
    covered = np.asarray(erased[..., 0] > 0)
    areas = covered.sum((1, 2))
    assert (areas == covered.any(1).sum(1) * covered.any(2).sum(1)).all()
    assert (areas > 0).mean() == pytest.approx(0.3, abs=0.05)
    assert 0.015 < areas[areas > 0].min() / 2048 < 0.04 and 0.35 < areas.max() / 2048 < 0.42


def test_drop_path_skips_blocks_in_training_alone():
    model = Backbone(Architecture(trunk="tiny", size=(16, 8)), drop_path=0.5)
    variables, images = model.filled(model.shapes(), jax.random.key(0)), np.ones((8, 16, 8, 3))

    @jax.jit
    def pooled(key):
        options = {"rngs": key, "mutable": "batch_stats"}
        return [model.apply(variables, images, train=t, **options)[0].pooled for t in (True, False)]

    training, testing = pooled(jax.random.key(0))
    assert np.ptp(training, axis=0).max() > 0.1 and np.ptp(testing, axis=0).max() < 1e-4


def small_task(validation=None, **changes):
    pixels = np.random.default_rng(0).integers(255, size=(24, 8, 8, 3), dtype=np.uint8)
    own = {"trunk": "test_training_parts:Small", "size": (8, 8), "people_per_batch": 2}
    components.allow_import(__name__)
    settings = BackboneSettings(**own | changes)
    people = (np.arange(24) // 4).astype(str)
    return BackboneTask(settings, Source.of_array(pixels), people, 0, "float32", None, validation)


class Small(nn.Module):
    gain: float = 1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(6)(x.reshape(len(x), -1)))
        return self.gain * nn.Dense(6)(nn.relu(x)) + 1


def test_replicas_average_what_their_batches_would_give_alone():
    settings = {"optimiser": "sgd", "learning_rate": 0.1, "losses": ("triplet", "centre")}
    still = dataclasses.replace(BackboneSettings().augment, flip=0.0)

    def stepped(task, step):
        trainer, feed = Trainer(task), Feed("resident", task.source, task.sample, 1)
        start = jax.device_get(trainer.initial_state().variables)
        state, _ = trainer.advance(
            trainer.initial_state(), feed.table, next(feed.chunks([step])), 1
        )
        return jax.tree.map(np.subtract, jax.device_get(state.variables), start)

    both = small_task(replicas=2, augment=still, steps=10, **settings)
    assert (both.settings.steps, both.settings.learning_rate) == (5, 0.2)
    alone = small_task(augment=still, **settings | {"learning_rate": 0.2})
    expected = jax.tree.map(lambda a, b: (a + b) / 2, stepped(alone, 2), stepped(alone, 3))
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), stepped(both, 1), expected)


class Scripted:
    """A validation whose best score is its second. It may ask for a stop, as a preemption does."""

    def __init__(self, done=0, stop_after=None):
        self.done, self.stop_after, self.seen = done, stop_after, []

    def scores(self, architecture, variables):
        self.seen.append(jax.device_get(variables))
        self.done += 1
        if self.done == self.stop_after:
            signal.raise_signal(signal.SIGTERM)
        return {"mAP": [50, 70, 60, 65][self.done - 1]}


def test_the_best_weights_are_kept_through_a_resume(tmp_path):
    def train(name, validation, log_every):
        task = small_task(validation, **settings)
        stage = Stage(files.absolute(tmp_path), name, {})
        variables, _ = fit(task, stage, Loop(log_every=log_every), "resident")
        return variables, task.trained(variables).variables

    settings = {"steps": 27, "validations": 4, "keep_best": True, "frozen": "trunk.Dense_0"}
    settings |= {"sampler": "identity_epochs", "losses": ("identity", "centre"), "l2": 0.1}
    last, kept = train("unbroken", unbroken := Scripted(), 5)
    jax.tree.map(np.testing.assert_array_equal, kept, unbroken.seen[1])
    first, final = (each["params"]["trunk"] for each in unbroken.seen[::3])
    assert last["best"]["step"] == 14
    assert [(first[n]["kernel"] == final[n]["kernel"]).all() for n in ("Dense_0", "Dense_1")] == [
        1,
        0,
    ]
    with pytest.raises(SystemExit, match=str(PREEMPTED)):
        train("broken", Scripted(stop_after=3), 5)
    jax.tree.map(np.testing.assert_array_equal, train("broken", Scripted(done=3), 5)[0], last)


def test_a_collapse_stops_with_its_cause(tmp_path):
    task = small_task(trunk="test_training_parts:Small(gain=0)", steps=500)
    with pytest.raises(UserError, match="collapsed: since step 1 it has given the same output"):
        fit(task, Stage(files.absolute(tmp_path), "backbone", {}), Loop(), "resident")


def test_validation_curves_lie_under_a_readable_name_and_end_at_the_models_score(run):
    (file,) = run.glob("tensorboard/demo,*steps=60,*seed=0/backbone-*/events.*")
    curve = {
        step: value for tag, step, value in scalars(file.read_bytes()) if tag == "validation/mAP"
    }
    assert list(curve) == [15, 30, 45, 60]
    held, precisions = Run.load(run).features().training(held_out=True), []
    for feature, person, camera in zip(held.features, held.person, held.camera):
        listed = held[(held.person != person) | (held.camera != camera)]
        hits = (
            listed.person[np.argsort(np.linalg.norm(listed.features - feature, axis=1))] == person
        )
        precisions += [(hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean()] * int(hits.any())
    assert curve[60] == pytest.approx(100 * np.mean(precisions), abs=0.1)


def test_several_data_sets_train_together_and_none_may_then_be_scored(people, tmp_path):
    pedestrians.generate(files.absolute(tmp_path / "other"), 20, similar_clothes=True)
    flags = [
        "run",
        "cmc:demo",
        *QUICK,
        f"--config.data.root={people}",
        "--workdir",
        tmp_path / "run",
    ]
    assert "repeats images" in refusal(*flags, f"--config.backbone.also_train_on={people}")
    cli(*flags, f"--config.backbone.also_train_on={tmp_path / 'other'}")
    assert any("other" in note for note in results_of(tmp_path / "run", "cmc")["meta"]["notes"])
    scoring = ["run", "cmc", f"--config.model={tmp_path / 'run'}", "--workdir", tmp_path / "scored"]
    for root in (people, tmp_path / "other"):
        assert "trained on" in refusal(
            *scoring, f"--config.data.root={root}", "--config.data.resplit"
        )
