"""Training and embedding beside PyTorch, at equal model, batch, precision and augmentation.

    python benchmarks/throughput.py                 # Sized for the device that JAX finds.
    python benchmarks/throughput.py --trunks resnet50 --batch 64 --steps 200

It needs only JAX, Flax, optax, Orbax, Pillow, PyTorch and timm, and no data or weights. Each
contender runs in its own process, so that they do not share a device's memory.

- `reid-jax`: the product's Trainer and Embedder, with the images held as uint8.
- `torch`: as re-ID tools run it, with DataLoader workers that decode JPEG files and augment them,
  channels-last, and autocast on a GPU.
- `torch resident`: the same with the images on the device and no decoding; on a GPU, with
  torch.compile too.
- `reid-jax files`: embedding from the JPEG files, as `reid-jax embed` does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from timing import print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))  # A bare host need not install the project.

SIZES = {"resnet18": (128, 64), "resnet50": (256, 128)}
STORED, CLASSES, SHIFT, RATE, DECAY = (128, 64), 751, 0.04, 3.5e-4, 0.05
IMAGES = 4 * CLASSES
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def timed(job, images):
    """Return images a second once warm, and the seconds more that the first call took."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return images / min(times[1:]), max(times[0] - min(times[1:]), 0)


def run_ours(args):
    import jax

    from reid_jax import devices
    from reid_jax.data.augment import Augmentation
    from reid_jax.data.dataset import Dataset, Folder
    from reid_jax.data.feeds import Feed, Source
    from reid_jax.data.records import Record, Records
    from reid_jax.retrieval.embedder import Embedder
    from reid_jax.training.backbone import BackboneSettings, BackboneTask
    from reid_jax.training.trainer import Trainer

    settings = BackboneSettings(
        trunk=args.trunk,
        size=SIZES[args.trunk],
        stored_size=STORED,
        people_per_batch=args.batch // 4,
        learning_rate=RATE,
        weight_decay=DECAY,
        augment=Augmentation(shift=SHIFT, erase=0.5),
    )
    records = Records.of(Record(f"{row}.jpg", str(row // 4), "") for row in range(IMAGES))
    dataset = Dataset("generated", Folder(args.folder), records)
    source = Source.of_images(dataset, STORED)
    task = BackboneTask(settings, source, records.person, 0, devices.compute_dtype("auto"))
    length = min(args.steps, 10 if devices.on_cpu() else 50)
    trainer, feed = Trainer(task), Feed("resident", source, task.sample, length)
    state = trainer.initial_state()

    def train():
        nonlocal state
        for chunk in feed.chunks(range(0, args.steps, length)):
            state, _ = trainer.advance(state, feed.table, chunk, np.int32(length))
        jax.block_until_ready(state)

    training = timed(train, -(-args.steps // length) * length * args.batch)
    embedder, pixels = (
        Embedder(task.trained(jax.device_get(state.variables)), "auto"),
        np.asarray(feed.table),
    )
    readers = {
        "reid-jax": lambda rows: pixels[rows % IMAGES],
        "reid-jax files": lambda rows: source.read(rows % IMAGES),
    }
    return {"training, reid-jax": training} | {
        f"embedding, {name}": timed(
            lambda read=read: embedder.embed_rows(read, args.embed), args.embed
        )
        for name, read in readers.items()
    }


def run_torch(args):
    import timm
    import torch
    import torch.nn.functional as F
    from torchvision import transforms as T

    gpu, size = torch.cuda.is_available(), SIZES[args.trunk]
    device, pad = "cuda" if gpu else "cpu", round(SHIFT * size[0])
    torch.backends.cudnn.benchmark = True
    trunk = timm.create_model(args.trunk, num_classes=0)
    neck, classifier = (
        torch.nn.BatchNorm1d(trunk.num_features),
        torch.nn.Linear(trunk.num_features, CLASSES, False),
    )
    model = torch.nn.ModuleList([trunk, neck, classifier]).to(
        device, memory_format=torch.channels_last
    )
    optimiser = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def pooled(images):
        with torch.autocast(device, torch.bfloat16, enabled=gpu):
            return trunk(images.contiguous(memory_format=torch.channels_last)).float()

    def loss_of(images, person):
        features, same = pooled(images), person[:, None] == person
        distances = torch.cdist(features, features)
        gap = (distances * same).amax(1) - distances.masked_fill(same, torch.inf).amin(1)
        return (
            F.cross_entropy(classifier(neck(features)), person, label_smoothing=0.1)
            + F.softplus(gap).mean()
        )

    def features_of(images):
        return F.normalize(neck(pooled(images)))

    def train(batches, loss):
        model.train()
        for images, person in batches:
            optimiser.zero_grad()
            value = loss(images.to(device, non_blocking=True), person.to(device, non_blocking=True))
            value.backward()
            optimiser.step()
        value.item()

    def embed(batches, features):
        model.eval()
        with torch.no_grad():
            torch.cat(
                [features(images.to(device, non_blocking=True)).clone() for images, _ in batches]
            ).cpu()

    class Crops(torch.utils.data.Dataset):
        def __init__(self, *steps):
            self.transform = T.Compose(
                [T.Resize(size), *steps[:2], T.ToTensor(), T.Normalize(MEAN, STD), *steps[2:]]
            )

        def __getitem__(self, row):
            return self.transform(Image.open(f"{args.folder}/{row}.jpg").convert("RGB")), row // 4

    def loader(crops, batches):
        workers = min(len(os.sched_getaffinity(0)), 16) if gpu else 1
        options = {"num_workers": workers, "pin_memory": gpu, "persistent_workers": True}
        return torch.utils.data.DataLoader(crops, batch_sampler=batches.tolist(), **options)

    table = np.stack([Image.open(f"{args.folder}/{row}.jpg") for row in range(IMAGES)])
    table, mean, std = (torch.tensor(each, device=device) for each in (table, MEAN, STD))

    def resized(pixels):
        return F.interpolate(
            ((pixels / 255 - mean) / std).permute(0, 3, 1, 2), size, mode="bilinear"
        )

    def augmented(pixels):
        """Flip, pad and crop, and erase, with each image's own draws."""
        images, draws = (
            F.pad(resized(pixels), [pad] * 4),
            torch.rand(8, len(pixels), 1, 1, device=device),
        )
        y, x = torch.arange(size[0], device=device)[:, None], torch.arange(size[1], device=device)
        top, left = (draws[:2] * (2 * pad + 1)).long()
        columns = torch.where(draws[2] < 0.5, x, x.flip(0)) + left
        images = images[
            torch.arange(len(pixels), device=device)[:, None, None], :, y + top, columns
        ]
        area, aspect = (0.02 + 0.38 * draws[3]) * size[0] * size[1], 0.3 ** (2 * draws[4] - 1)
        tall, wide = (area * aspect).sqrt(), (area / aspect).sqrt()
        y, x = y - draws[5] * (size[0] - tall), x - draws[6] * (size[1] - wide)
        erased = (y >= 0) & (y < tall) & (x >= 0) & (x < wide) & (draws[7] < 0.5)
        return images.masked_fill(erased[..., None], 0).permute(0, 3, 1, 2)

    def resident(batches):
        return ((table[rows], rows // 4) for rows in torch.tensor(batches, device=device))

    people = np.random.default_rng(0).random((args.steps, CLASSES)).argsort()[:, : args.batch // 4]
    to_train = (4 * people[..., None] + np.arange(4)).reshape(args.steps, -1)
    to_embed = np.arange(args.embed).reshape(-1, 256 if gpu else 16) % IMAGES
    training = loader(
        Crops(T.RandomHorizontalFlip(), T.RandomCrop(size, pad), T.RandomErasing()), to_train
    )
    testing = loader(Crops(), to_embed)
    compiled = torch.compile if gpu or args.compile else lambda function: function
    fast_loss = compiled(lambda pixels, person: loss_of(augmented(pixels), person))
    fast_features = compiled(lambda pixels: features_of(resized(pixels)))
    return {
        "training, torch": timed(lambda: train(training, loss_of), to_train.size),
        "training, torch resident": timed(
            lambda: train(resident(to_train), fast_loss), to_train.size
        ),
        "embedding, torch": timed(lambda: embed(testing, features_of), args.embed),
        "embedding, torch resident": timed(
            lambda: embed(resident(to_embed), fast_features), args.embed
        ),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trunks", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--compile", action="store_true", help="use torch.compile on a CPU too")
    for name in ("batch", "steps", "embed"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("side", "trunk", "folder"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps({"ours": run_ours, "torch": run_torch}[args.side](args)))
        return

    kind = subprocess.check_output(
        [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"], text=True
    )
    cpu = kind.strip() == "cpu"
    print(f"Device: {kind.strip()}; {'float32' if cpu else 'bfloat16'}")
    print_header("model", "batch", "job", "images/s", "first call, s more", "reid-jax over this")
    with tempfile.TemporaryDirectory() as folder:
        for row, noise in enumerate(
            np.random.default_rng(0).integers(255, size=(IMAGES, 16, 8, 3), dtype="u1")
        ):
            Image.fromarray(noise).resize(STORED[::-1]).save(f"{folder}/{row}.jpg")
        for trunk in args.trunks:
            batch = args.batch or (16 if cpu and trunk == "resnet50" else 64)
            sizes = {"batch": batch, "steps": args.steps or (10 if cpu else 200)}
            sizes["embed"] = args.embed or (
                (1024 if trunk == "resnet18" else 256) if cpu else 32_768
            )
            flags = [
                f"--{key}={value}"
                for key, value in {**sizes, "trunk": trunk, "folder": folder}.items()
            ]
            rates = {}
            for side in ("ours", "torch"):
                job = [
                    sys.executable,
                    __file__,
                    f"--side={side}",
                    *flags,
                    *["--compile"] * args.compile,
                ]
                rates |= json.loads(subprocess.check_output(job).splitlines()[-1])
            for job, (rate, first) in sorted(
                rates.items(), key=lambda item: item[0][0], reverse=True
            ):
                like = (
                    "embedding, reid-jax files"
                    if job == "embedding, torch"
                    else f"{job.split()[0]} reid-jax"
                )
                ratio = f"{rates[like][0] / rate:.2f}×" if "torch" in job else ""
                print_row(trunk, batch, job, rate, f"{first:.1f}", ratio)


if __name__ == "__main__":
    main()
