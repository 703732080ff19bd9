"""Trains a step of each model as an accelerator would, and prints what test_accelerators.py checks.

It is a program of its own, since the number of devices is fixed when JAX starts.
"""

import dataclasses
import json
import re
import sys

import jax
import numpy as np

from reid_jax import devices
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.layouts import load_dataset
from reid_jax.experiments.config import recipe_config
from reid_jax.models import osnet, resnet, siamese, vit
from reid_jax.models.backbone import Backbone
from reid_jax.retrieval.embedder import Embedder
from reid_jax.training.adaptation import AdaptSettings, AdaptTask
from reid_jax.training.backbone import BackboneTask
from reid_jax.training.fusion import FusionSettings, FusionTask, GruVariant
from reid_jax.training.residual_fusion import ResidualFusionTask
from reid_jax.training.siamese import SiameseTask
from reid_jax.training.trainer import Trainer
from reid_jax.training.unlabelled import Unlabelled

COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\("
SIZE = (32, 16)
# Every kind of layer, in fewer blocks, since compiling is what takes the time.
resnet.ResNet101.keywords.update(depths=(1, 1), width=8)
vit.Base.keywords.update(depth=2, width=24)
vit.DinoSmall.keywords.update(depth=2, width=24)
osnet.CHANNELS = osnet.CHANNELS[:2]
BACKBONES = {
    "bot": ("bot", {"trunk": "tiny"}),
    "strong": ("strong", {"trunk": "resnet101", "ibn": True}),
    "vit": (
        "vit",
        {"size": (32, 32), "images_per_person": 1, "stem": "convolutional", "jigsaw": True},
    ),
    "dinov2": ("vit", {"trunk": "dinov2_small", "size": (28, 14)}),
    "osnet": ("small", {"trunk": "osnet_ain_x0_25", "head": "fc512", "people_per_batch": 4}),
    "alexnet": ("alexnet", {"size": (67, 67), "people_per_batch": 4}),
}


def drawn_by_numpy(model, variables, key):
    """Stand in for `Backbone.filled`, which would be one more program to compile."""
    rng = np.random.default_rng(0)

    def drawn(path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return (rng.normal(0, 0.05, leaf.shape) + (path[-1].key in ("var", "scale", "p"))).astype(
            "f4"
        )

    return jax.tree.map_with_path(drawn, variables)


def backbone(data, recipe, changes):
    small = {"size": SIZE, "stored_size": SIZE, "people_per_batch": 2, "images_per_person": 2}
    settings = recipe_config("cmc", recipe).on_these_devices().backbone
    settings = dataclasses.replace(settings, weights="", **small | changes)
    source = Source.of_images(data, SIZE)
    return BackboneTask(settings, source, data.records.person, 0, devices.compute_dtype("auto"))


def compiled(task, state=None):
    """Return the step, compiled and with its arguments, after lowering it for both accelerators."""
    trainer, feed = Trainer(task), Feed("resident", task.source, task.sample, 1)
    arguments = state or trainer.initial_state(), feed.table, next(feed.chunks([0])), np.int32(1)
    traced = trainer.advance.trace(*arguments)
    lowered = [traced.lower(lowering_platforms=(each,)).as_text() for each in ("cuda", "tpu")]
    return traced.lower().compile(), arguments, lowered


def one_step(task, state=None):
    step, arguments, lowered = compiled(task, state)
    before = jax.device_get(arguments[0].variables["params"])
    state, logs = step(*arguments)
    variables = jax.device_get(state.variables)
    moved = jax.tree.map(lambda a, b: (a != b).any(), before, variables["params"])
    products = [re.findall(r"stablehlo.(?:convolution|dot_general).*", text) for text in lowered]
    return variables, {
        "loss": float(logs["loss"][0]),
        "moved": any(jax.tree.leaves(moved)),
        "bfloat16": [any("bf16" in line for line in lines) for lines in products],
    }


def main(root):
    devices.on_cpu, Backbone.filled = lambda: False, drawn_by_numpy
    devices.cache_compiled_code()
    data, found = load_dataset(root).split("train"), {"devices": jax.device_count()}
    for name, arguments in BACKBONES.items():
        task = backbone(data, *arguments)
        variables, found[name] = one_step(task)
        features = Embedder(task.trained(variables), "bfloat16").embed_rows(task.source.read, 3)
        found[name]["finite"] = bool(np.isfinite(features).all())
        if name == "bot":
            start = task.trained(variables)

    site = Unlabelled.of(data)
    task = AdaptTask(
        AdaptSettings(steps=8, learning_rate=1e-3), start, site, task.source, 0, "bfloat16"
    )
    state = jax.device_get(Trainer(task).initial_state())
    proxies = state.variables["proxies"]
    state.variables["proxies"] = proxies | dict.fromkeys(
        ("person", "of_crop"), np.arange(len(site), dtype="i4") % 16
    )
    task.follow(state.variables)
    found["adaptation"] = one_step(task, devices.replicate(state))[1]

    crops = data.records.crops(np.random.default_rng(0).normal(size=(len(data), 8)).astype("f4"))
    variants = [GruVariant(FusionSettings(batch_size=8, width=8), seed) for seed in (0, 1)]
    found["gru"] = one_step(FusionTask(variants, crops))[1]
    found["residual gru"] = one_step(ResidualFusionTask(variants, crops, None))[1]
    box = dataclasses.replace(recipe_config("hierarchical", "demo").siamese, people_per_batch=4)
    source, is_probe = Source.of_images(data, siamese.SIZE), np.zeros(len(data), bool)
    found["siamese"] = one_step(SiameseTask(box, source, data.records, is_probe, 0))[1]

    task = backbone(data, "bot", {})
    found["collectives"] = len(re.findall(COLLECTIVE, compiled(task)[0].as_text()))
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
