"""The sections that show why a model fails."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image

from reid_jax.data.dataset import Folder
from reid_jax.evaluation.diagnosis import Failure
from reid_jax.features import FeatureSet
from reid_jax.report.sections import Strip, Strips, Table, text_width
from reid_jax.report.strips import THUMBNAIL, ranked_strip, thumbnail

MAX_HEADER_COLUMNS = 64  # Cameras whose names take more are numbered.


def worst_strips(
    failures: Iterable[Failure], features: FeatureSet, folder: Folder, method: str
) -> Strips:
    strips = []
    for query, precision, first_rank, top in failures:
        person, camera = features["query"].people[query], features["query"].camera[query]
        label = f"{person} in {camera}: AP {precision:.1f}, first match at {first_rank:,.0f}"
        strips.append(ranked_strip(label, np.array([query]), top, features, folder))
    return Strips(f"The worst queries with one view, by {method}", strips)


def camera_table(cameras: Sequence[str], figures: np.ndarray, method: str) -> Table:
    names = header = list(cameras)
    if sum(map(text_width, cameras)) > MAX_HEADER_COLUMNS:
        header = [str(number) for number in range(1, len(cameras) + 1)]
        names = [f"{number}. {name}" for number, name in zip(header, cameras)]
    rows = [
        [name, *("" if np.isnan(rank1) else f"{rank1:.1f} / {mAP:.1f}" for rank1, mAP in row)]
        for name, row in zip(names, figures)
    ]
    note = "Rank-1 / mAP of one view from the row's camera, searched in the column's camera alone."
    return Table(f"Camera by camera, by {method}", ["query", *header], rows, note, detail=True)


def activation_strips(groups: Mapping[str, Sequence[Image.Image]], maps: np.ndarray) -> Strips:
    """Return a row for each group, with each crop beside its map. `maps` runs over all groups."""
    heats, strips = iter(maps), []
    for label, crops in groups.items():
        pairs = [(crop, _overlay(crop, next(heats))) for crop in crops]
        strips.append(Strip(label, (), [thumbnail(each) for pair in pairs for each in pair], ()))
    return Strips("Where the model's last map is active: yellow is the most", strips)


def _overlay(crop: Image.Image, energy: np.ndarray) -> Image.Image:
    scaled = (energy - energy.min()) / (np.ptp(energy) or 1)
    smooth = Image.fromarray(scaled.astype(np.float32)).resize(THUMBNAIL, Image.Resampling.BILINEAR)
    heat = Image.fromarray(colormaps["inferno"](np.asarray(smooth), bytes=True)[..., :3])
    return Image.blend(crop.convert("RGB").resize(THUMBNAIL), heat, 0.6)
