"""Pictures of ranked lists."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reid_jax.data import images
from reid_jax.data.dataset import Folder
from reid_jax.evaluation.protocols import Trials
from reid_jax.features import Crops
from reid_jax.matching.fusions import Matcher
from reid_jax.report.sections import Strip

THUMBNAIL = (64, 128)  # Width, height.
TOP = 10


def thumbnail(image: Image.Image, size: tuple[int, int] = THUMBNAIL) -> bytes:
    return images.encode(image.resize(size))


def strips_as_views_are_added(
    trials: Trials, matcher: Matcher, query: Crops, gallery: Crops, folder: Folder, people: int = 2
) -> list[Strip]:
    """Follow the first people with the most views: they are not picked for their results."""
    assert query.path is not None and gallery.path is not None
    probes, strips = trials.probes[0], []
    for probe in np.flatnonzero(probes.k == probes.k.max())[:people]:
        views = probes.views[probe, : probes.k[probe]]
        rows = np.arange(len(gallery))[probes.rows]
        if probes.trial_cameras:
            rows = rows[probes.trial_cameras.searched(probe)[trials.coverage.gallery_camera[rows]]]
        if trials.exclude_same_camera:
            rows = rows[gallery.camera[rows] != query.camera[views[0]]]
        fuse = matcher.compare(query.anonymous()[views], rows)
        person = query.people[views[0]]
        for k in range(1, len(views) + 1):
            top = rows[np.argsort(fuse(np.arange(k)[None], None)[0], kind="stable")[:TOP]]
            asked, found = (
                [thumbnail(folder.open(path)) for path in paths]
                for paths in (query.path[views[:k]], gallery.path[top])
            )
            strips.append(Strip(f"{person}, k = {k}", asked, found, gallery.people[top] == person))
    return strips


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
