"""Protocols. Each turns labels alone into trials: which views search which gallery crops."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from reid_jax.errors import UserError, check_range
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.features import Rows

MAX_PROBES = 2_000_000
SINGLE_SHOT_DRAWS = 20

Cameras = tuple[int, ...]


class Unsupported(UserError):
    """The data cannot support a protocol."""


@dataclass(frozen=True)
class Rules:
    exclude_same_camera: bool = True  # CMC drops a person's own crops from the query's camera.
    gallery_cameras: int = 1  # In each gallery of FSP.
    any_gallery_camera: bool = False  # In FSP a person need be in only one of them.
    max_query_cameras: int = 0  # 0 is no cap.
    min_people: int = 1  # Trials with fewer people are dropped.
    cameras: tuple[str, ...] = ()  # Keep FSP and VSP to these.
    shared_people: int = 0  # Or to the largest set of cameras that shares this many people.
    more_views: bool = False  # Fill the gaps in the queries with gallery crops.
    tracks: bool = True  # Where the data has tracks, score their means. False scores each crop.
    frames_per_track: int = 0  # Use at most this many of each, evenly spaced. 0 is all.

    def __post_init__(self) -> None:
        names = ("max_query_cameras", "min_people", "shared_people", "frames_per_track")
        counts = dict.fromkeys(names, (0, math.inf))
        check_range("eval", self, gallery_cameras=(1, math.inf), **counts)


class TrialCameras(NamedTuple):
    cameras: np.ndarray  # bool [trials, cameras]: which each trial searches.
    of_probe: np.ndarray

    def searched(self, probes: Rows) -> np.ndarray:
        return self.cameras[self.of_probe[probes]]


@dataclass(frozen=True)
class Probes:
    """Searches among the same gallery rows. A probe is one or more views of one person."""

    name: str
    rows: Rows
    views: np.ndarray  # [probes, most views]: query rows in camera order, padded with -1.
    weight: np.ndarray  # [probes]: how many queries each stands for.
    trial_cameras: TrialCameras | None = (
        None  # Where they search different cameras among those rows.
    )

    def __getitem__(self, probes: slice) -> Probes:
        cameras = self.trial_cameras
        cameras = cameras and cameras._replace(of_probe=cameras.of_probe[probes])
        return Probes(self.name, self.rows, self.views[probes], self.weight[probes], cameras)

    @property
    def k(self) -> np.ndarray:
        return (self.views >= 0).sum(1)


@dataclass(frozen=True)
class Trials:
    protocol: str
    coverage: CameraCoverage
    probes: Sequence[Probes]
    skipped: int = 0  # Queries with no match to find.
    exclude_same_camera: bool = False
    # A refinement sees each probe's own rows alone. Otherwise it sees every gallery crop but those
    # that are copies of a query.
    drawn: bool = False

    @property
    def most_views(self) -> int:
        return max(probes.views.shape[1] for probes in self.probes)


def cmc(coverage: CameraCoverage, rules: Rules, seed: int = 0) -> Trials:
    """Each query image searches the whole gallery."""
    rows = _single_queries(coverage, rules)
    probes = Probes("all", slice(None), rows[:, None], np.ones(len(rows)))
    skipped = len(coverage.query_person) - len(rows)
    return Trials("cmc", coverage, [probes], skipped, rules.exclude_same_camera)


def single_shot(coverage: CameraCoverage, rules: Rules, seed: int = 0) -> Trials:
    """As for CUHK03: the gallery is one random crop of each person, from other cameras."""
    findable = _single_queries(coverage, rules)
    rng = np.random.default_rng(seed)
    probes = []
    for camera in np.unique(coverage.query_camera[findable]):
        views = findable[coverage.query_camera[findable] == camera, None]
        closed = (coverage.gallery_camera == camera) & rules.exclude_same_camera
        weight = np.full(len(views), 1 / SINGLE_SHOT_DRAWS)
        for _ in range(SINGLE_SHOT_DRAWS):
            rows = rng.permutation(np.flatnonzero(~closed))
            first = np.unique(coverage.gallery_identity[rows], return_index=True)[1]
            probes.append(Probes(coverage.cameras[camera], np.sort(rows[first]), views, weight))
    skipped = len(coverage.query_person) - len(findable)
    return Trials("single_shot", coverage, probes, skipped, drawn=True)


def vsp(coverage: CameraCoverage, rules: Rules, seed: int = 0) -> Trials:
    """The Variable Set Protocol: any set of cameras queries all the others."""
    usable, sightings = _sightings(coverage, rules, seed)
    cap = rules.max_query_cameras or len(usable)
    sizes = [(len(views), range(1, min(cap, len(views)) + 1)) for views, _ in sightings]
    _check_size("VSP", sum(math.comb(count, k) for count, ks in sizes for k in ks))
    trials: dict[Cameras, list[Cameras]] = collections.defaultdict(list)
    for views, in_gallery in sightings:
        for cameras in _subsets(tuple(views), cap):
            if not in_gallery.issubset(cameras):
                trials[cameras].append(tuple(views[camera] for camera in cameras))
    trials = {cameras: found for cameras, found in trials.items() if len(found) >= rules.min_people}
    if not trials:
        raise Unsupported(
            f"VSP has no trial in which {max(rules.min_people, 1)} or more people have a query "
            "image in one camera and a gallery image in another. `reid-jax inspect` shows what "
            "the data allows."
        )
    searched = np.tile(usable, (len(trials), 1))
    for row, cameras in zip(searched, trials):
        row[list(cameras)] = False
    views_of = _padded([views for found in trials.values() for views in found])
    trial = np.repeat(np.arange(len(trials)), [len(found) for found in trials.values()])
    rows = slice(None) if usable.all() else np.flatnonzero(usable[coverage.gallery_camera])
    probes = Probes("all", rows, views_of, np.ones(len(trial)), TrialCameras(searched, trial))
    return Trials("vsp", coverage, [probes])


def fsp(coverage: CameraCoverage, rules: Rules, seed: int = 0) -> Trials:
    """The Fixed Set Protocol: the gallery and the people stay fixed while views are added."""
    usable, sightings = _sightings(coverage, rules, seed)
    others = int(usable.sum()) - rules.gallery_cameras
    size = min(rules.max_query_cameras or others, others)
    trials: dict[tuple[Cameras, Cameras], list[Cameras]] = collections.defaultdict(list)
    total = widest = 0
    for views, in_gallery in sightings:
        possible = np.flatnonzero(usable).tolist() if rules.any_gallery_camera else in_gallery
        for gallery in combinations(sorted(possible), rules.gallery_cameras):
            if in_gallery.isdisjoint(gallery):
                continue
            spare = [camera for camera in views if camera not in gallery]
            widest = max(widest, len(spare))
            if 0 < size <= len(spare):
                total += math.comb(len(spare), size) * (2**size - 1)
                _check_size("FSP", total)
                for cameras in combinations(spare, size):
                    trials[gallery, cameras].append(tuple(views[camera] for camera in cameras))
    # With a cap, one set of views can belong to several trials. It is ranked once, and weighted.
    counts: dict[Cameras, collections.Counter] = collections.defaultdict(collections.Counter)
    for (gallery, _), people in sorted(trials.items()):
        if len(people) >= rules.min_people:
            counts[gallery].update(part for views in people for part in _subsets(views, size))
    if not counts:
        raise Unsupported(_why_no_fsp(rules, size, widest))
    probes = [
        Probes(
            "+".join(coverage.cameras[list(gallery)]),
            np.flatnonzero(np.isin(coverage.gallery_camera, gallery)),
            _padded(list(counted)),
            np.array(list(counted.values()), float),
        )
        for gallery, counted in counts.items()
    ]
    return Trials("fsp", coverage, probes)


PROTOCOLS: dict[str, Callable[[CameraCoverage, Rules, int], Trials]] = {
    "cmc": cmc,
    "fsp": fsp,
    "vsp": vsp,
    "single_shot": single_shot,
}


def _single_queries(coverage: CameraCoverage, rules: Rules) -> np.ndarray:
    if rules.more_views:
        raise Unsupported("more_views would change CMC's queries. Use it with FSP or VSP alone.")
    return _findable(coverage, rules.exclude_same_camera)


def _findable(coverage: CameraCoverage, exclude_same_camera: bool) -> np.ndarray:
    """Return the query rows that have a true match in the gallery."""
    counts = coverage.gallery_counts()
    anywhere = counts.sum(1)[coverage.query_person]
    own_camera = counts[coverage.query_person, coverage.query_camera]
    rows = np.flatnonzero(anywhere - own_camera * exclude_same_camera)
    if not anywhere.any():
        raise Unsupported("No query's person is in the gallery. Check that their names agree.")
    if not len(rows):
        raise Unsupported(
            "Every true match comes from the query's own camera, and the same-camera rule drops "
            "those. To score without the rule, use configs/cmc.py with "
            "--config.eval.exclude_same_camera=false, or `reid-jax score --keep-same-camera`."
        )
    return rows


def _sightings(
    coverage: CameraCoverage, rules: Rules, seed: int
) -> tuple[np.ndarray, list[tuple[dict[int, int], set[int]]]]:
    """Return the cameras in use, and each person's query row by camera and gallery cameras."""
    _findable(coverage, exclude_same_camera=True)
    shared = coverage.shared_cameras(rules.shared_people) if rules.shared_people else ()
    usable = coverage.among(rules.cameras or shared)
    views = np.where(usable, coverage.views(seed), -1).tolist()
    in_gallery = (coverage.gallery_counts() > 0) & usable
    return usable, [
        ({c: row for c, row in enumerate(rows) if row >= 0}, set(np.flatnonzero(seen).tolist()))
        for rows, seen in zip(views, in_gallery)
    ]


def _subsets(items: Cameras, largest: int) -> Iterator[Cameras]:
    sizes = range(1, min(largest, len(items)) + 1)
    return (subset for size in sizes for subset in combinations(items, size))


def _padded(views: list[Cameras]) -> np.ndarray:
    width = max(map(len, views))
    return np.array([rows + (-1,) * (width - len(rows)) for rows in views])


def _check_size(protocol: str, probes: int) -> None:
    if probes > MAX_PROBES:
        raise Unsupported(
            f"{protocol} would rank more than {MAX_PROBES:,} sets of views, which is the limit. "
            "Cap them, as with --config.eval.max_query_cameras=3 or `score --max-query-cameras 3`."
        )


def _why_no_fsp(rules: Rules, size: int, widest: int) -> str:
    need = (
        f"FSP needs {max(rules.min_people, 1)} or more people who are in {rules.gallery_cameras} "
        f"gallery camera(s) and have a query image in {max(size, 1)} other camera(s)"
    )
    if not widest:
        return f"{need}, and there are none. Lower gallery_cameras, or use CMC or VSP."
    if widest >= size:
        return f"{need}, and no set of cameras has that many. Lower min_people."
    return (
        f"{need}, but nobody has more than {widest}. The data allows VSP, CMC, and FSP with "
        f"--config.eval.max_query_cameras={widest} (`score --max-query-cameras {widest}`)."
    )
