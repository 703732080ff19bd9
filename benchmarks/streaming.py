"""The streaming feed: its host memory at two sizes, and its speed beside PyTorch's DataLoader.

python benchmarks/streaming.py memory
python benchmarks/streaming.py speed MARKET_1501 [--torch-python PYTHON]

Neither side trains. Each delivers batches of 64 training images, of 16 people, in host memory.
"""

import argparse
import math
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import print_header, print_row

from reid_jax import files
from reid_jax.data import samplers
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.layouts import load_dataset, prepared
from reid_jax.data.pixel_files import PixelFile, PixelFiles
from reid_jax.labels import codes

MARKET, SIZE, PEOPLE, IMAGES, CHUNK = 12_936, (128, 64), 16, 4, 10
BATCH = PEOPLE * IMAGES
# What each loader does for an image. See streaming_torch.py.
LOADERS = {
    "augmented": "decodes, resizes to 256×128, flips, crops, normalises, erases",
    "decoded": "decodes",
    "mapped": "copies its decoded pixels",
}


def megabytes():
    """Return the process's own memory, and that of the files it maps, which the system may drop."""
    with open("/proc/self/statm") as file:
        resident, mapped = map(int, file.read().split()[1:3])
    return np.array([resident - mapped, mapped]) * resource.getpagesize() / 2**20


def epoch(count):
    """Stream a file of random pixels once, and return the memory after each chunk."""
    shape, rng = (count, *SIZE, 3), np.random.default_rng(0)
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(count):
            file.write(rng.bytes(math.prod(shape[1:])))
        file.flush()
        pixels = PixelFiles((PixelFile(file.name, shape),), np.zeros(count, int), np.arange(count))
        sample = samplers.RandomImages(np.zeros(count, np.int32), BATCH, 1, 0)
        feed = Feed("tf_data", Source(shape, np.uint8, pixels.read, pixels), sample, CHUNK)
        return [megabytes() for _ in feed.chunks(range(0, count // BATCH, CHUNK))]


def memory():
    print_header(
        "images", "decoded, MB", "MB at a quarter", "at the end", "at most", "mapped, at most"
    )
    for count in (MARKET, 10 * MARKET):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            own, mapped = np.transpose(fresh.apply(epoch, (count,)))
        decoded = count * math.prod(SIZE) * 3 / 2**20
        print_row(f"{count:,}", decoded, own[len(own) // 4], own[-1], own.max(), mapped.max())


def feed_rate(feed, steps):
    """Return images a second, with the sampler's time and the copy into a JAX array."""
    start = time.perf_counter()
    for chunk in feed.chunks(range(0, steps, CHUNK)):
        chunk["items"].block_until_ready()
    return steps * BATCH / (time.perf_counter() - start)


def speed(args):
    market = load_dataset(args.root).split("train")
    sample = samplers.PKSampler(codes(market.records.person), PEOPLE, IMAGES, 0)
    with tempfile.TemporaryDirectory() as scratch:
        prepared.write(market, files.absolute(f"{scratch}/prepared"))
        np.savez(
            f"{scratch}/job.npz",
            paths=market.rooted().path,
            batches=[sample(step)["rows"] for step in range(2000)],
            pixels=f"{scratch}/prepared/pixels-train.uint8",
        )
        script = Path(__file__).with_name("streaming_torch.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([args.torch_python, script, f"{scratch}/job.npz"], **pipes) as torch:

            def loader_rate(kind, workers):
                print(kind, workers, file=torch.stdin, flush=True)
                return float(torch.stdout.readline())

            ready, plain = (
                Feed("tf_data", Source.of_images(dataset, SIZE), sample, CHUNK)
                for dataset in (load_dataset(f"{scratch}/prepared"), market)
            )
            sides = {
                ("tf.data, prepared", LOADERS["mapped"]): partial(feed_rate, ready, 1000),
                ("tf.data, a folder", LOADERS["decoded"]): partial(feed_rate, plain, 60),
            }
            for kind, work in LOADERS.items():
                for workers in (0, os.process_cpu_count()):
                    name = f"DataLoader, {workers} worker(s)"
                    sides[name, work] = partial(loader_rate, kind, workers)
            for feed in (ready, plain):  # Import TensorFlow, and trace.
                feed_rate(feed, CHUNK)
            # The sides take turns, so that other work on the machine slows them alike.
            rates = np.array([[rate() for rate in sides.values()] for _ in range(args.rounds)])
    print_header("feed", "for each image, it", "images/s", "range", "the first row's lead")
    for side, own in zip(sides, rates.T):
        lead = np.median(rates[:, 0] / own)
        print_row(*side, np.median(own), f"{own.min():,.0f} to {own.max():,.0f}", f"{lead:.1f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    verbs = parser.add_subparsers(required=True, dest="verb")
    verbs.add_parser("memory")
    own = verbs.add_parser("speed")
    own.add_argument("root")
    own.add_argument("--torch-python", default=sys.executable)
    own.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.verb == "speed":
        speed(args)
    else:
        memory()
