"""Pictures of ranked lists."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reid_jax.data import images
from reid_jax.data.dataset import Folder
from reid_jax.evaluation.protocols import Trials
from reid_jax.evaluation.scoring import Compare, ranked_lists
from reid_jax.features import FeatureSet
from reid_jax.matching.rank import rank
from reid_jax.report.rows import counted
from reid_jax.report.sections import Strip

THUMBNAIL = (64, 128)  # Width, height.
TOP = 10


def thumbnail(image: Image.Image, size: tuple[int, int] = THUMBNAIL) -> bytes:
    return images.encode(image.resize(size))


def scored_lists(
    trials: Trials, compare: Compare, people: int = 2
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query rows and the top gallery rows of some scored lists, as views are added.

    They follow the first people with the most views, who are not picked for their results.
    """
    probes = trials.probes[0]
    rows, k = np.arange(len(trials.coverage.gallery_person))[probes.rows], probes.k
    for longest in probes.views[k == k.max()][:people]:
        on_the_way = np.flatnonzero(((probes.views == longest) | (probes.views < 0)).all(1))
        for probe in on_the_way[np.argsort(k[on_the_way])]:
            ((_, block),) = ranked_lists(trials, probes[probe : probe + 1], compare)
            listed = None if block.listed is None else block.listed[0]
            yield longest[: k[probe]], rows[rank(block.distances[0], TOP, listed).rows]


def strips_as_views_are_added(
    trials: Trials, compare: Compare, features: FeatureSet, folder: Folder
) -> list[Strip]:
    people = features["query"].people
    return [
        ranked_strip(
            f"Person {people[views[0]]}, {counted(len(views), 'view')}",
            views,
            top,
            features,
            folder,
        )
        for views, top in scored_lists(trials, compare)
    ]


def ranked_strip(
    label: str, views: np.ndarray, top: np.ndarray, features: FeatureSet, folder: Folder
) -> Strip:
    query, gallery = features["query"], features["gallery"]
    assert query.path is not None and gallery.path is not None
    asked, found = (
        [thumbnail(folder.open(path)) for path in paths]
        for paths in (query.path[views], gallery.path[top])
    )
    return Strip(label, asked, found, gallery.people[top] == query.people[views[0]])


def picture_strip(views: Sequence[Image.Image], found: Sequence[Image.Image]) -> Image.Image:
    """Return the views, a gap, and the ranked crops, each over its caption."""
    width, height = THUMBNAIL
    cells = [
        *((view, "query") for view in views),
        None,
        *((c, str(r)) for r, c in enumerate(found, 1)),
    ]
    strip = Image.new("RGB", (len(cells) * (width + 4) + 4, height + 26), "white")
    pen, font = ImageDraw.Draw(strip), ImageFont.load_default(12)
    for index, cell in enumerate(cells):
        if cell:
            left = 4 + index * (width + 4)
            strip.paste(cell[0].resize(THUMBNAIL), (left, 4))
            pen.text((left + width / 2, height + 15), cell[1], "black", font, "mm")
    return strip
