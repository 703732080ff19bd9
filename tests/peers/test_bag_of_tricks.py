"""The `bot` recipe against its source's own code. It needs pytorch-ignite, yacs and REID_TOOLS."""

import dataclasses
import importlib
import random
from unittest import mock

import families
import jax
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp

from reid_jax.data import pedestrians
from reid_jax.data.augment import Augmentation, augment
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.layouts import load_dataset
from reid_jax.data.samplers import IdentityEpochs
from reid_jax.experiments.config import recipe_config
from reid_jax.files import absolute
from reid_jax.models.pretrained import read_weights
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.trainer import Trainer

TOOL = "reid-strong-baseline"
BOT = dataclasses.replace(recipe_config("cmc", "bot").backbone, replicas=1)
pytestmark = pytest.mark.skipif(not (families.TOOLS / TOOL).exists(), reason="see families.py")


@pytest.fixture
def cfg():
    with families.inside(TOOL) as folder, mock.patch.object(torch.Tensor, "cuda", lambda x: x):
        cfg = importlib.import_module("config").cfg
        cfg.merge_from_file(folder / "configs/softmax_triplet_with_center.yml")
        yield cfg


def scheduler_of(optimiser, cfg):
    s = cfg.SOLVER
    settings = s.STEPS, s.GAMMA, s.WARMUP_FACTOR, s.WARMUP_ITERS, s.WARMUP_METHOD
    return importlib.import_module("solver").WarmupMultiStepLR(optimiser, *settings)


def test_the_learning_rate_is_the_same_at_every_step(cfg):
    optimiser = torch.optim.Adam([torch.zeros(1)], cfg.SOLVER.BASE_LR)
    scheduler, expected = scheduler_of(optimiser, cfg), []
    for _ in range(cfg.SOLVER.MAX_EPOCHS):
        scheduler.step()  # Its trainer steps as each epoch starts.
        expected += [optimiser.param_groups[0]["lr"]] * 183
    settings = BOT.sized(183)
    np.testing.assert_allclose(jax.vmap(settings.rate)(np.arange(settings.steps)), expected, 1e-5)


@pytest.fixture
def in_float64(monkeypatch):
    """In float32, Adam's first steps and hard mining blow rounding up past the tolerance."""
    monkeypatch.setattr(jax.numpy, "float32", jax.numpy.float64)
    with jax.enable_x64():
        yield


def test_twenty_steps_have_the_same_losses(cfg, tmp_path, in_float64):
    pedestrians.generate(absolute(tmp_path / "people"), 40)
    data = load_dataset(tmp_path / "people")
    smaller = {"size": (64, 32), "people_per_batch": 4}  # For a CPU.
    settings = dataclasses.replace(BOT, **smaller, augment=Augmentation(flip=0))
    pixels = data.pixels(np.arange(len(data)), settings.size).astype(float)
    task = BackboneTask(settings, Source.of_array(pixels), data.records.person, 0, float)
    trainer, feed = Trainer(task), Feed("resident", task.source, task.sample, 20)
    state = jax.tree.map(
        lambda x: x.astype(float if x.dtype.kind == "f" else x.dtype), trainer.initial_state()
    )
    classes = task.model.classes

    weights = {key: torch.tensor(array) for key, array in read_weights(BOT.weights).items()}
    cfg.MODEL.PRETRAIN_PATH = str(tmp_path / "imagenet.pth")
    torch.save(weights, cfg.MODEL.PRETRAIN_PATH)
    model = importlib.import_module("modeling").build_model(cfg, classes).double()
    loss, centres = importlib.import_module("layers").make_loss_with_center(cfg, classes)
    start = jax.device_get(state.variables)
    model.classifier.weight.data = torch.tensor(start["params"]["classifier"]["kernel"].T.copy())
    centres.centers.data = torch.tensor(start["memory"]["losses"]["centre"]["centres"])
    optimisers = importlib.import_module("solver").make_optimizer_with_center(cfg, model, centres)
    scheduler_of(optimisers[0], cfg).step()
    assert task.settings.steps / 120 > 20, "these steps all lie in the first epoch"
    engine = importlib.import_module("engine.trainer").create_supervised_trainer_with_center(
        model, centres, *optimisers, loss, cfg.SOLVER.CENTER_LOSS_WEIGHT
    )
    expected, (mean, std) = [], np.float32([cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD])
    for step in range(20):
        batch = task.sample(step)
        images = torch.tensor((pixels[batch["rows"]] / 255 - mean) / std).permute(0, 3, 1, 2)
        expected.append(engine.run([(images, torch.tensor(batch["person"]).long())]).output[0])

    _, logs = trainer.advance(state, feed.table, next(feed.chunks([0])), np.int32(20))
    print("largest relative error", np.abs(logs["loss"] / np.array(expected) - 1).max())
    np.testing.assert_allclose(logs["loss"], expected, rtol=1e-3)


def test_the_sampler_has_the_same_statistics(cfg):
    random.seed(0), np.random.seed(0)  # noqa: NPY002
    sizes = np.clip(np.random.default_rng(0).gamma(2, 8.6, 751).astype(int), 2, 72)  # As Market's.
    person, epochs = np.repeat(np.arange(751), sizes), 40
    sampler = importlib.import_module("data.samplers").RandomIdentitySampler
    source = sampler([("", each, 0) for each in person], 64, 4)
    theirs = np.concatenate([list(source) for _ in range(epochs)]).reshape(-1, 16, 4)
    sample = IdentityEpochs(person, 16, 4, 0)
    ours = np.array([sample(step)["rows"] for step in range(len(theirs))]).reshape(-1, 16, 4)
    assert sample.batches_per_epoch == pytest.approx(len(theirs) / epochs, abs=1)

    def statistics(batches):
        """How often each image comes, each hand's distinct images, and the drift in an epoch."""
        distinct = (np.diff(np.sort(batches), axis=-1) > 0).sum(-1).ravel()
        return np.bincount(batches.ravel()), distinct, sizes[person[batches]].mean((1, 2))

    for mine, source in zip(statistics(ours), statistics(theirs)):
        assert ks_2samp(mine, source).statistic < 0.02


def test_the_augmentation_has_the_same_statistics(cfg):
    random.seed(0), torch.manual_seed(0)
    picture, count = np.full((*BOT.size, 3), 255, np.uint8), 3000
    picture[:, :64, 2] = 200  # So that a flip shows.
    transform = importlib.import_module("data.transforms").build_transforms(cfg)
    mean, std = (np.float32(cfg.INPUT[name]) for name in ("PIXEL_MEAN", "PIXEL_STD"))
    theirs = (transform(Image.fromarray(picture)).numpy().T.swapaxes(0, 1) for _ in range(count))
    one = jax.jit(lambda key: augment(key, picture[None], BOT.size, BOT.augment)[0])
    ours = (np.asarray(one(key)) for key in jax.random.split(jax.random.key(0), count))

    def statistics(image):
        erased = np.abs(image - (mean + mean * std)).max(-1) < 1e-3
        rows, columns = erased.any(1), erased.any(0)
        black = image[..., 0] < 0.01
        shifts = [black[:10].sum() - black[-10:].sum(), black[:, :10].sum() - black[:, -10:].sum()]
        flipped = image[..., 2][~erased & ~black][0] > 0.9
        return rows.sum(), columns.sum(), rows.argmax(), columns.argmax(), *shifts, flipped

    mine = np.array(list(map(statistics, ours)))
    source = np.array([statistics(image * std + mean) for image in theirs])
    assert 0.45 < (mine[:, 0] > 0).mean() < 0.55
    assert ks_2samp(mine, source).statistic.max() < 0.045
