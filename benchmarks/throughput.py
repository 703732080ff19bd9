"""Training and embedding beside PyTorch, at equal model, batch, precision and augmentation.

    python benchmarks/throughput.py                 # Sized for the device that JAX finds.
    python benchmarks/throughput.py --trunks resnet50 --batch 64 --steps 200

It needs only JAX, Flax, optax, Orbax, Pillow, PyTorch and timm, with torchreid for OSNet, and no
data or weights. Each job has its own process, on the first GPU, and is timed alone.

A GPU trains in bfloat16, and embeds both in float32, which is reid-jax's default, and in bfloat16.
Float32 is without TF32 on both sides. A CPU only trains, in float32; see embedding.py.

- `reid-jax`: the product's Trainer and Embedder, with the images held as uint8.
- `torch`: as re-ID tools run it, with DataLoader workers that decode JPEG files and augment them,
  channels-last, and autocast on a GPU.
- `torch resident`: the same with the images on the device and no decoding; on a GPU, with
  torch.compile too, and CUDA graphs in training.
- `torch channels-first`: resident and not compiled, in the layout that suits cuDNN's float32.
- `reid-jax files`: embedding from the JPEG files, as `reid-jax embed` does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import best_of, device_kind, print_header, print_row

sys.path.insert(0, str(Path(__file__).parents[1]))  # A bare host need not install the project.

SIZES = {"resnet18": (128, 64), "resnet50": (256, 128)}
SIZES |= dict.fromkeys(("osnet_x0_25", "osnet_ain_x1_0"), (256, 128))
STORED, CLASSES, SHIFT, RATE, DECAY = (128, 64), 751, 0.04, 3.5e-4, 0.05
IMAGES, READY = 4 * CLASSES, "Ready to be timed."
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def our_jobs(args):
    """Yield each job's work, precision and contender, and a function that runs it."""
    import jax

    from reid_jax import devices
    from reid_jax.data.augment import Augmentation
    from reid_jax.data.dataset import Dataset, Folder
    from reid_jax.data.feeds import Feed, Source
    from reid_jax.data.records import Record, Records
    from reid_jax.retrieval.embedder import Embedder
    from reid_jax.training.backbone import BackboneTask
    from reid_jax.training.backbone_settings import BackboneSettings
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
    precision = args.precisions[-1]
    task = BackboneTask(settings, source, records.person, 0, devices.compute_dtype(precision))
    length = min(args.steps, 10 if devices.on_cpu() else 50)
    trainer, feed = Trainer(task, precision), Feed("resident", source, task.sample, length)
    state = trainer.initial_state()

    def train():
        nonlocal state
        for chunk in feed.chunks(range(0, args.steps, length)):
            state, _ = trainer.advance(state, feed.table, chunk, np.int32(length))
        jax.block_until_ready(state)

    yield "training", precision, "reid-jax", train
    stored, pixels = task.trained(jax.device_get(state.variables)), np.asarray(feed.table)
    readers = {
        "reid-jax": lambda rows: pixels[rows % IMAGES],
        "reid-jax files": lambda rows: source.read(rows % IMAGES),
    }
    for precision in args.precisions:
        embedder = Embedder(stored, precision)
        for name, read in readers.items():
            yield "embedding", precision, name, partial(embedder.embed_rows, read, args.embed)


def torch_jobs(args):
    """Yield as `our_jobs` does."""
    import timm
    import torch
    import torch.nn.functional as F
    from torchvision import transforms as T

    gpu, size = torch.cuda.is_available(), SIZES[args.trunk]
    device, pad = "cuda" if gpu else "cpu", round(SHIFT * size[0])
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if args.trunk.startswith("osnet"):
        from torchreid.models import build_model

        osnet = build_model(args.trunk, CLASSES, pretrained=False)
        layers = [
            layer for name, layer in osnet.named_children() if name not in ("fc", "classifier")
        ]
        trunk = torch.nn.Sequential(*layers, torch.nn.Flatten())
        trunk.num_features = osnet.fc[0].in_features
    else:
        trunk = timm.create_model(args.trunk, num_classes=0)
    neck, classifier = (
        torch.nn.BatchNorm1d(trunk.num_features),
        torch.nn.Linear(trunk.num_features, CLASSES, False),
    )
    model = torch.nn.ModuleList([trunk, neck, classifier]).to(
        device, memory_format=torch.channels_last
    )
    optimiser = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def pooled(images, precision, layout=torch.channels_last):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return trunk(images.contiguous(memory_format=layout)).float()

    def loss_of(images, person, **how):
        features, same = pooled(images, args.precisions[-1], **how), person[:, None] == person
        distances = torch.cdist(features, features)
        gap = (distances * same).amax(1) - distances.masked_fill(same, torch.inf).amin(1)
        return (
            F.cross_entropy(classifier(neck(features)), person, label_smoothing=0.1)
            + F.softplus(gap).mean()
        )

    def features_of(images, **how):
        return F.normalize(neck(pooled(images, **how)))

    def train(batches, loss):
        model.train()
        for images, person in batches:
            torch.compiler.cudagraph_mark_step_begin()
            optimiser.zero_grad()
            value = loss(images.to(device, non_blocking=True), person.to(device, non_blocking=True))
            value.backward()
            optimiser.step()
        value.item()

    def embed(batches, features, **how):
        model.eval()
        with torch.no_grad():
            torch.cat(
                [features(images.to(device, non_blocking=True), **how) for images, _ in batches]
            ).cpu()

    class Crops(torch.utils.data.Dataset):
        def __init__(self, *steps):
            self.transform = T.Compose(
                [T.Resize(size), *steps[:2], T.ToTensor(), T.Normalize(MEAN, STD), *steps[2:]]
            )

        def __getitem__(self, row):
            return self.transform(Image.open(f"{args.folder}/{row}.jpg").convert("RGB")), row // 4

    def loader(crops, batches):
        workers = min(os.process_cpu_count(), 16) if gpu else 1
        options = {"num_workers": workers, "pin_memory": gpu, "persistent_workers": True}
        options["multiprocessing_context"] = "fork"  # A local class cannot be pickled.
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
    compiled = partial(torch.compile, disable=not (gpu or args.compile))
    fast_loss = compiled(
        lambda pixels, person: loss_of(augmented(pixels), person),
        mode="reduce-overhead" if gpu else None,
    )

    def resident_features(pixels, **how):
        return features_of(resized(pixels), **how)

    def embed_resident(features, **how):
        embed(resident(to_embed), features, **how)

    def train_channels_first():
        model.to(memory_format=(layout := torch.contiguous_format))
        train(resident(to_train), lambda x, person: loss_of(augmented(x), person, layout=layout))

    precision = args.precisions[-1]
    yield "training", precision, "torch", lambda: train(training, loss_of)
    yield "training", precision, "torch resident", lambda: train(resident(to_train), fast_loss)
    yield "training", precision, "torch channels-first", train_channels_first
    for precision in args.precisions:
        job = partial(embed, testing, features_of, precision=precision)
        yield "embedding", precision, "torch", job
        job = partial(embed_resident, compiled(resident_features), precision=precision)
        yield "embedding", precision, "torch resident", job
    how = {"precision": "float32", "layout": torch.contiguous_format}
    model.to(memory_format=how["layout"])
    job = partial(embed_resident, resident_features, **how)
    yield "embedding", "float32", "torch channels-first", job


def jobs_of(args):
    """Return each job's work, precision and contender, with ours first."""
    training = ["reid-jax", "torch", "torch resident"]
    training += ["torch channels-first"] * (args.precisions == ["float32"])
    jobs = [("training", args.precisions[-1], contender) for contender in training]
    for precision in args.precisions * bool(args.embed):
        embedding = ["reid-jax", "reid-jax files", "torch", "torch resident"]
        embedding += ["torch channels-first"] * (precision == "float32")
        jobs += [("embedding", precision, contender) for contender in embedding]
    return jobs


def time_job(args):
    """Warm up, wait for a line of input, and print images a second and the first call's extra."""
    side = torch_jobs if args.job[2].startswith("torch") else our_jobs
    job = next(job for *name, job in side(args) if name == args.job)
    first, _ = best_of(1, job)
    print(READY, flush=True)
    sys.stdin.readline()
    best, _ = best_of(2, job)
    images = args.steps * args.batch if args.job[0] == "training" else args.embed
    print(json.dumps([images / best, max(first - best, 0)]))


def measure(jobs, flags, together):
    """Yield each job with its figures, or with None if it failed. They are timed one at a time."""

    def started(job):
        command = [sys.executable, __file__, *flags, "--job", *job]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    for group in [jobs] if together else [[job] for job in jobs]:
        processes = list(map(started, group))
        for process in processes:
            any(line.strip() == READY for line in process.stdout)
        for job, process in zip(group, processes):
            output, _ = process.communicate("\n")
            yield job, None if process.returncode else json.loads(output.splitlines()[-1])


def compare(args, flags, together):
    """Print and yield a row for each job of one trunk."""
    rates = {}
    for (work, precision, contender), figures in measure(jobs_of(args), flags, together):
        rate, first = figures or (None, None)
        rates[work, precision, contender] = rate
        from_files = (work, contender) == ("embedding", "torch")
        ours = rates[work, precision, "reid-jax files" if from_files else "reid-jax"]
        ratio = ours / rate if ours and rate and contender.startswith("torch") else None
        names = {"model": args.trunk, "batch": args.batch, "job": work, "precision": precision}
        row = names | {"contender": contender, "images_per_second": rate, "first_call": first}
        print_row(*(row | {"images_per_second": rate or "failed"}).values(), ratio or "")
        yield row | {"ours_over_this": ratio}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trunks", nargs="+", default=list(SIZES)[:2], choices=SIZES)
    parser.add_argument("--compile", action="store_true", help="use torch.compile on a CPU too")
    for name in ("batch", "steps", "embed"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--json", metavar="OUT", help="also write the rows here")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    for name in ("trunk", "folder"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    parser.add_argument("--precisions", nargs="+", help=argparse.SUPPRESS)  # The last one trains.
    args = parser.parse_args()
    if args.job:
        return time_job(args)

    # JAX would take every GPU, and PyTorch one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    kind = device_kind()
    cpu, rows = kind == "cpu", []
    if cpu:  # Nor may PyTorch have a GPU that JAX cannot use.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    steps = args.steps or (10 if cpu else 200)
    steps += -steps % min(steps, 10 if cpu else 50)  # Whole compiled calls.
    precisions = args.precisions or (["float32"] if cpu else ["float32", "bfloat16"])
    print(f"Device: {kind}")
    print_header(
        *("model", "training batch", "job", "precision", "contender"),
        *("images/s", "first call, s more", "reid-jax over this"),
    )
    with tempfile.TemporaryDirectory() as folder:
        for row, noise in enumerate(
            np.random.default_rng(0).integers(255, size=(IMAGES, 16, 8, 3), dtype="u1")
        ):
            Image.fromarray(noise).resize(STORED[::-1]).save(f"{folder}/{row}.jpg")
        for trunk in args.trunks:
            batch = args.batch or (16 if cpu and trunk in ("resnet50", "osnet_ain_x1_0") else 64)
            embed = args.embed or (0 if cpu else 16_384)
            own = {"trunk": trunk, "batch": batch, "steps": steps, "embed": embed, "folder": folder}
            flags = [f"--{key}={value}" for key, value in own.items()]
            flags += [*["--compile"] * args.compile, "--precisions", *precisions]
            # Compiling is most of a GPU's time here, so there the jobs all warm up at once.
            rows += compare(parser.parse_args(flags), flags, together=not cpu)
    if args.json:
        Path(args.json).write_text(json.dumps(rows, indent=1))
    return any(row["images_per_second"] is None for row in rows)


if __name__ == "__main__":
    sys.exit(main())
