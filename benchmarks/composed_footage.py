"""Finds known people from end to end, in footage that is composed from Market-1501's crops.

    python benchmarks/composed_footage.py MARKET OUT --model MODEL --detector DETECTOR

Each camera's video pastes a test person's crops from that camera along a straight walk, with
nearer walkers in front. So the people's looks are real, and their motion and the scene are not.
OUT gets the videos, their CSV, and each one's true boxes. --compose-only stops there.
"""

import argparse
import functools
import math
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image
from timing import print_header, print_row
from tracking import people_of_tracks, table

from reid_jax import Crops, Gallery, Scene, Search, StoredGallery
from reid_jax.data.layouts import read_dataset
from reid_jax.evaluation.clusters import bcubed

BETWEEN_CAMERAS = 15.0  # Seconds.


class Walk(NamedTuple):
    person: int
    pictures: list
    start: float
    seconds: float
    heights: np.ndarray  # At its two ends, as shares of the frame's.
    direction: int

    def box(self, time, size):
        done = (time - self.start) / self.seconds
        height = size[1] * np.interp(done, (0, 1), self.heights)
        left = (size[0] + height / 2) * (done if self.direction else 1 - done) - height / 2
        return np.array([left, 0.3 * size[1] - 0.1 * height, height / 2, height]).round()


def walks_by_camera(market, args, rng):
    dataset = read_dataset(market).split("gallery")
    records = dataset[dataset.identified()].records
    cameras = {camera: [] for camera in np.unique(records.camera)[: args.cameras]}
    for person, name in enumerate(rng.permutation(np.unique(records.person))[: args.people], 1):
        for place, (camera, walks) in enumerate(cameras.items()):
            paths = records.path[(records.person == name) & (records.camera == camera)]
            if pictures := [dataset.folder.open(path) for path in paths]:
                start = args.apart * (person + rng.random()) + BETWEEN_CAMERAS * (
                    place + rng.random()
                )
                heights = rng.uniform(0.25, 0.55) * rng.uniform(0.85, 1.15, 2)
                seconds = 2 / heights.mean() / rng.uniform(0.6, 0.9)
                walks.append(Walk(person, pictures, start, seconds, heights, rng.integers(2)))
    return cameras


def film(path, walks, size, rate, rng):
    """Write a video, and beside it its boxes."""
    patches = Image.fromarray(rng.integers(100, 150, (9, 16, 3), np.uint8))
    ground = np.asarray(patches.resize(size, Image.Resampling.BICUBIC))
    # Grain that changes from frame to frame makes the video as costly to decode as a camera's.
    grains = rng.integers(0, 16, (23, *size[::-1], 1), np.uint8)
    grounds, lines = [Image.fromarray(ground + grain) for grain in grains], []
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "h264", rate, {"preset": "veryfast", "b": str(size[0] * size[1] * rate // 8)}
        )
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = *size, "yuv420p"
        for frame in range(math.ceil(rate * max(w.start + w.seconds for w in walks))):
            time, scene = frame / rate, grounds[frame % len(grounds)].copy()
            here = [(w.box(time, size), w) for w in walks if 0 <= time - w.start < w.seconds]
            for box, walk in sorted(here, key=lambda each: each[0][3]):
                left, top, width, height = map(int, box)
                shown = int((time - walk.start) / walk.seconds * len(walk.pictures))
                scene.paste(walk.pictures[shown].resize((width, height), 2), (left, top))
                if -width / 2 < left < size[0] - width / 2:
                    lines.append(f"{frame + 1},{walk.person},{left},{top},{width},{height}\n")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(scene))))
        container.mux(stream.encode())
    path.with_suffix(".txt").write_text("".join(lines))


def searched(gallery, person_of, queries):
    """Return rank-1 and mAP in the other cameras. A walk counts once, and a missed one as 0."""
    figures = []
    for person, query, others in queries:
        search = Search(gallery, query, exclude_cameras=query.camera)
        right, seen = [], set()
        for hit in search.rank(top=len(gallery.crops)):
            if person_of(hit) != person or hit.camera not in seen:
                right.append(person_of(hit) == person)
                seen |= {hit.camera} if right[-1] else set()
        precision = np.cumsum(right) / np.arange(1, len(right) + 1)
        figures.append([right[0], precision[right].sum() / others])
    return "{:.1f} / {:.1f}".format(*100 * np.mean(figures, axis=0))


def measure(args, cameras, size):
    site = StoredGallery(args.out / "site")
    site.add(args.out / "videos.csv", model=args.model, detector=args.detector)
    model, person, pure, matched, found = site.model, {}, 0, 0, 0
    for camera in cameras:
        truth, ours = (args.out / f"{camera}.txt").read_text(), site.mot(camera=camera)
        counts = people_of_tracks(table(truth), table(ours))
        main = {str(t): int(own.argmax()) for t, own in enumerate(counts) if own.any()}
        person |= main
        pure, matched, found = (
            pure + counts.max(1).sum(),
            matched + counts.sum(),
            found + len({*main.values()}),
        )
    walks = [(camera, walk) for camera, own in cameras.items() for walk in own]
    tracks = len({crop.track for crop in site.list()})
    print(f"{found} of {len(walks)} walks were found, as {tracks} tracks.")
    print(f"{100 * pure / matched:.1f}% of matched boxes are of their track's main person.")

    queries, whole = [], []
    for camera, walk in walks:
        time, count = walk.start + walk.seconds / 2, len(walk.pictures)
        crop = Scene(args.out / f"{camera}.mp4", time).crop(walk.box(time, size))
        query = Crops(model.embed([crop]), np.array([camera]), time=np.array([time]))
        if others := sum(w.person == walk.person for _, w in walks) - 1:
            queries.append((walk.person, query, others))
        known = {"camera": camera, "time": time, "track": str(walk.person)}
        whole.append(
            Crops(model.embed(walk.pictures), **{k: np.full(count, v) for k, v in known.items()})
        )
    print_header(f"{len(queries)} queries from a scene", "rank-1 / mAP")
    print_row("The footage", searched(site.open(), lambda hit: person.get(hit.track), queries))
    source = Gallery(functools.reduce(Crops.__add__, whole))
    print_row("Its crops, as true tracks", searched(source, lambda hit: int(hit.track), queries))
    groups = {(c.person, c.track) for own in site.people() for c in own if c.track in person}
    guessed, true = np.array([(group, person[track]) for group, track in groups]).T
    print("`gallery people`, by BCubed over tracks:", bcubed(guessed, true))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="osnet_ain_x1_0_msmt17")
    parser.add_argument("--detector", default="yolox_nano")
    for name, default in {"people": 60, "cameras": 6, "height": 360, "rate": 10, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--apart", type=float, default=2.0, help="seconds between people")
    parser.add_argument("--compose-only", action="store_true")
    args = parser.parse_args()
    rng, size = np.random.default_rng(args.seed), (args.height * 16 // 9, args.height)
    cameras = walks_by_camera(args.market, args, rng)
    if not (args.out / "videos.csv").exists():
        args.out.mkdir(parents=True, exist_ok=True)
        for camera, walks in cameras.items():
            film(args.out / f"{camera}.mp4", walks, size, args.rate, rng)
        rows = (f"{camera}.mp4,{camera},0\n" for camera in cameras)
        (args.out / "videos.csv").write_text("path,camera,start\n" + "".join(rows))
    if not args.compose_only:
        measure(args, cameras, size)
