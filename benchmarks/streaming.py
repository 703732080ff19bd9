"""Host memory while one epoch streams from prepared shards, at Market-1501's size and ten times it.

python benchmarks/streaming.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np
from PIL import Image
from timing import print_header, print_row

from reid_jax import files
from reid_jax.data import images, samplers
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.feeds import Feed, Source
from reid_jax.data.layouts import load_dataset, prepared
from reid_jax.data.records import Record, Records

MARKET, BATCH, CHUNK = 12_936, 64, 10


@dataclass(frozen=True)
class Repeated(Folder):
    """Gives every path one of a few pictures, in place of a folder of many files."""

    pictures: list[bytes]

    def read(self, path):
        return self.pictures[int(path) % len(self.pictures)]


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20


def stream(root):
    dataset = load_dataset(root)
    sample = samplers.RandomImages(np.zeros(len(dataset), np.int32), BATCH, 0)
    feed = Feed("tf_data", Source.of_images(dataset, (128, 64)), sample, CHUNK)
    marks = [
        (time.perf_counter(), resident_megabytes())
        for _ in feed.chunks(range(0, len(dataset) // BATCH, CHUNK))
    ]
    rate = (len(marks) - 1) * CHUNK * BATCH / (marks[-1][0] - marks[0][0])
    memory = [marks[index][1] for index in (len(marks) // 4, len(marks) // 2, -1)]
    print_row(f"{len(dataset):,}", len(dataset) * 128 * 64 * 3 / 2**20, *memory, rate)


def prepare(root, count):
    noise = np.random.default_rng(0).integers(255, size=(997, 16, 8, 3), dtype=np.uint8)
    folder = Repeated(
        "", [images.encode(Image.fromarray(each).resize((64, 128))) for each in noise]
    )
    records = Records.of(
        Record(str(row), str(row // 16), "1", "train") for row in range(int(count))
    )
    prepared.write(Dataset("generated", folder, records), files.absolute(root))


if len(sys.argv) > 1:
    {"prepare": prepare, "stream": stream}[sys.argv[1]](*sys.argv[2:])
else:
    print_header("images", "decoded, MB", "MB at a quarter", "at half", "at the end", "images/s")
    for count in (MARKET, 10 * MARKET):
        with tempfile.TemporaryDirectory() as root:
            for job in (["prepare", root, str(count)], ["stream", root]):
                subprocess.run([sys.executable, __file__, *job], check=True)
