"""PyTorch's side of streaming.py. For each line "KIND WORKERS", it prints images a second.

The loader is spared its sampler, whose batches are drawn already, and its workers' start.
"""

import multiprocessing
import sys
import time

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

SECONDS = 1.0
job = np.load(sys.argv[1])
paths, batches = job["paths"].tolist(), job["batches"].tolist()
pixels = np.memmap(str(job["pixels"]), np.uint8, "c").reshape(len(paths), 128, 64, 3)
bag_of_tricks = transforms.Compose(
    [
        transforms.Resize((256, 128)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop((256, 128), padding=10),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        transforms.RandomErasing(),
    ]
)


class Images(torch.utils.data.Dataset):
    def __init__(self, kind):
        self.kind = kind

    def __getitem__(self, row):
        if self.kind == "mapped":
            return torch.from_numpy(pixels[row])
        image = Image.open(paths[row]).convert("RGB")
        if self.kind == "decoded":
            return torch.from_numpy(np.array(image))
        return bag_of_tricks(image)


def rate(kind, workers):
    loader = torch.utils.data.DataLoader(Images(kind), batch_sampler=batches, num_workers=workers)
    stream, count = iter(loader), 0
    next(stream)
    start = time.perf_counter()
    for batch in stream:
        count += len(batch)
        if time.perf_counter() - start > SECONDS:
            break
    return count / (time.perf_counter() - start)


multiprocessing.set_start_method("fork")  # Any other would run this script again in each worker.
for line in sys.stdin:
    kind, workers = line.split()
    print(rate(kind, int(workers)), flush=True)
