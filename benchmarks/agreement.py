"""How far an accelerator's embeddings, losses and gradients lie from the CPU's.

    python benchmarks/agreement.py
    python benchmarks/agreement.py --models resnet50 gru --weights timm/resnet50.tv_in1k

Every row starts from the same weights and takes the same batches of generated pedestrians through
the product's Trainer, augmentation included, and through what search uses to embed. A figure is
|row - reference| / |reference|, and the reference is the CPU in float32. Two controls show what
rounding does with no accelerator: the CPU with each weight nudged by one part in ten million, and
the CPU in bfloat16.

It exits with status 1 if a row fails, or if the accelerator's float32 is beyond `LIMITS`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import device_kind, print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))  # A bare host need not install the project.

SIZES = {
    "resnet50": (256, 128),
    "dinov2_small": (252, 126),
    "resnet18": (128, 64),
    "alexnet": (227, 227),
}
MODELS = (*SIZES, "gru", "siamese")
STEPS, EMBEDDED = 3, 16
# A unit that rounding moves across a ReLU's kink changes its whole gradient, hence the wider limit.
LIMITS = {"embeddings": 1e-4, "losses": 1e-4, "gradients": 1e-1}


def backbone(args, dataset):
    from reid_jax import devices
    from reid_jax.data.augment import Augmentation
    from reid_jax.data.feeds import Source
    from reid_jax.retrieval.embedder import Embedder
    from reid_jax.training.backbone import BackboneTask
    from reid_jax.training.backbone_settings import BackboneSettings

    settings = BackboneSettings(
        trunk=args.model,
        size=SIZES[args.model],
        stored_size=(128, 64),
        weights=args.weights if args.model == "resnet50" else "",
        people_per_batch=4,
        learning_rate=0,
        augment=Augmentation(shift=0.04, zoom=0.1, colour=0.15, erase=0.5),
    )
    precision = args.precision.replace("fast", "float32")
    source = Source.of_images(dataset, settings.stored_size)
    dtype = devices.compute_dtype(precision)
    task = BackboneTask(settings, source, dataset.records.person, 0, dtype)

    def embed(variables):
        return (
            Embedder(task.trained(variables), precision).in_jax().embed_rows(source.read, EMBEDDED)
        )

    return task, embed


def gru(args, dataset):
    from reid_jax.retrieval.gru import Gru
    from reid_jax.training.fusion import FusionSettings, FusionTask, GruVariant
    from reid_jax.workdir.model_files import StoredModel

    features = dataset.pixels(np.arange(len(dataset)), (16, 8)).reshape(len(dataset), -1) / 255
    member = GruVariant(FusionSettings(learning_rate=0, batch_size=16), 0)
    task = FusionTask([member], dataset.records.crops(features))

    def embed(variables):
        card = {"width": member.settings.width, "unit_length": False}
        model = Gru(StoredModel("fusion", card, task.trained(variables)[0]))
        return list(model.steps(features[: 4 * EMBEDDED].reshape(4, EMBEDDED, -1)))

    return task, embed


def siamese(args, dataset):
    from reid_jax.data.feeds import Source
    from reid_jax.models.siamese import SIZE
    from reid_jax.papers.siamese_cascade.scorer import Siamese
    from reid_jax.training.siamese import SiameseSettings, SiameseTask
    from reid_jax.workdir.model_files import StoredModel

    settings = SiameseSettings(learning_rate=0, people_per_batch=8)
    source = Source.of_images(dataset, SIZE)
    task = SiameseTask(settings, source, dataset.records, np.zeros(len(dataset), bool), 0)

    def embed(variables):
        """Return every pair's similarity, which is what this network has for an embedding."""
        model = Siamese(StoredModel("siamese", {"mirror": False}, variables))
        maps = model.encode(source.read(np.arange(EMBEDDED)))
        return model.similarity(maps, maps)

    return task, embed


def measure(args):
    """Save one model's figures at one precision, on the device that JAX finds."""
    import jax
    import optax

    from reid_jax import devices
    from reid_jax.data.feeds import Feed
    from reid_jax.data.layouts import load_dataset
    from reid_jax.training.trainer import Trainer

    build = {"gru": gru, "siamese": siamese}.get(args.model, backbone)
    task, embed = build(args, load_dataset(f"{args.folder}/people"))
    trainer = Trainer(task, args.precision.replace("fast", "auto"))
    feed = Feed("resident", task.source, task.sample, STEPS)
    with jax.default_device(jax.devices("cpu")[0]):  # So that every row draws the same weights.
        start = jax.device_get(trainer.initial_state())

    def save(name, state):
        embeddings = [] if args.precision == "fast" else embed(state.variables)
        chunk = next(feed.chunks([0]))
        state, logs = trainer.advance(devices.replicate(state), feed.table, chunk, np.int32(STEPS))
        # At a rate of 0 the weights stay, and Adam's first moment is a weighted sum of gradients.
        moments = jax.tree.leaves(optax.tree.get(jax.device_get(state.optimiser), "mu"))
        gradients = np.concatenate([leaf.ravel() for leaf in moments])
        path = f"{args.folder}/{args.model} {args.device} {name}"
        np.savez(path, embeddings=embeddings, losses=logs["loss"], gradients=gradients)

    save(args.precision, start)
    if (args.device, args.precision) == ("cpu", "float32"):
        rng = np.random.default_rng(0)
        nudged = jax.tree.map(
            lambda leaf: (leaf * rng.normal(1, 1e-7, leaf.shape)).astype(leaf.dtype),
            start.variables,
        )
        save("nudged", start._replace(variables=nudged))


def rows_of(model):
    """Return devices and precisions. `fast` is float32 with the accelerator's default products."""
    rows = [("accelerator", "float32"), ("cpu", "nudged"), ("accelerator", "fast")]
    return rows + [("accelerator", "bfloat16"), ("cpu", "bfloat16")] * (model in SIZES)


def relative_error(values, reference):
    values, reference = values.astype(np.float64), reference.astype(np.float64)
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))


def report(folder, model, kind):
    """Print and yield a model's rows."""
    reference = Path(folder, f"{model} cpu float32.npz")
    for device, precision in rows_of(model):
        path, errors = Path(folder, f"{model} {device} {precision}.npz"), {}
        label = {
            "model": model,
            "device": "cpu" if device == "cpu" else kind,
            "precision": precision,
        }
        if path.exists() and reference.exists():
            with np.load(path) as row, np.load(reference) as wanted:
                errors = {k: relative_error(row[k], wanted[k]) for k in LIMITS if row[k].size}
        cells = (f"{errors[key]:.1e}" if key in errors else "" for key in LIMITS)
        print_row(*label.values(), *(cells if errors else ["failed"] * len(LIMITS)))
        limits = LIMITS if precision == "float32" else dict.fromkeys(LIMITS, np.inf)
        yield (
            label | errors | {"passed": bool(errors) and all(errors[k] < limits[k] for k in errors)}
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--weights", default="", help="for resnet50; other models' are random")
    parser.add_argument("--jobs", type=int, default=4, help="processes at once; default: 4")
    parser.add_argument("--json", metavar="OUT", help="also write the rows here")
    for name in ("model", "device", "precision", "folder"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.model:
        return measure(args)

    from reid_jax.data import pedestrians
    from reid_jax.files import absolute

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    kind = device_kind()
    if kind == "cpu":
        print("JAX finds no accelerator, so this compares the CPU with itself.")
    with tempfile.TemporaryDirectory() as folder:
        pedestrians.generate(absolute(folder) / "people", 24)

        # The models choose their convolution by JAX's default backend, so each row has a process.
        def run(model, device, precision):
            flags = {"model": model, "device": device, "precision": precision, "folder": folder}
            command = [sys.executable, __file__, f"--weights={args.weights}"]
            command += [f"--{key}={value}" for key, value in flags.items()]
            only_cpu = {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
            subprocess.run(command, env=os.environ | only_cpu)

        with ThreadPoolExecutor(args.jobs) as pool:
            for model in args.models:
                for device, precision in rows_of(model):
                    pool.submit(run, model, device, precision.replace("nudged", "float32"))
        print_header("model", "device", "precision", *LIMITS)
        rows = [row for model in args.models for row in report(folder, model, kind)]
    if args.json:
        Path(args.json).write_text(json.dumps(rows, indent=1))
    return not all(row["passed"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
