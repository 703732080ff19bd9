"""What `reid-jax inspect` says of a data set's labels."""

import textwrap

from reid_jax.data.dataset import Dataset
from reid_jax.errors import listed
from reid_jax.evaluation.coverage import CameraCoverage, cameras_per_person
from reid_jax.evaluation.protocols import PROTOCOLS, Rules, Unsupported
from reid_jax.evaluation.score import USUAL_PROTOCOLS
from reid_jax.features import SPLITS, Crops
from reid_jax.labels import natural_order
from reid_jax.matching.tracks import pooled
from reid_jax.report.sections import Table

BAR_WIDTH = 40


def describe(dataset: Dataset) -> str:
    known = dataset[dataset.identified()]
    has_tracks = bool((dataset.records.track != "").any())
    units = {name: pooled(dataset.split(name).records.crops()) for name in SPLITS}
    counts = [
        [
            name,
            f"{len(part):,}",
            *[f"{len(units[name]):,}"] * has_tracks,
            f"{len(set(known.split(name).records.person)):,}",
            len(set(part.records.camera)),
        ]
        for name in SPLITS
        if len(part := dataset.split(name))
    ]
    notes = [f"Cameras: {listed(natural_order(dataset.records.camera), 20)}", *dataset.notes]
    if distractors := int((dataset.records.person != "").sum()) - len(known):
        notes.append(f"{distractors:,} images are distractors, who are ranked but never sought.")
    header = ["split", "images", *["tracks"] * has_tracks, "people", "cameras"]
    parts = [str(Table(dataset.title, header, counts, "\n".join(notes)))]
    train = known.records.split == "train"
    for name, people in (("Training", known[train]), ("Test", known[~train])):
        if len(people):
            parts.append(_histogram(f"{name} people, by how many cameras see them", people))
    return "\n\n".join([*parts, _protocols(units["query"], units["gallery"])])


def _histogram(title: str, dataset: Dataset) -> str:
    people = cameras_per_person(dataset.records.crops())
    bars = [
        f"{cameras:>4} {count:>7,}  {'#' * -(-BAR_WIDTH * count // people.max())}".rstrip()
        for cameras, count in enumerate(people)
        if cameras
    ]
    return "\n".join([title, *bars])


def _protocols(query: Crops, gallery: Crops) -> str:
    if query.person is None or gallery.person is None:
        return "The protocols need labelled query and gallery images. `embed` and `search` do not."
    title = "Protocols" if query.track is None and gallery.track is None else "Protocols, by tracks"
    lines, coverage = [title], CameraCoverage.of(query, gallery)
    for name in USUAL_PROTOCOLS:
        try:
            trials = PROTOCOLS[name](coverage, Rules(), 0)
            queries = sum(probes.weight.sum() for probes in trials.probes)
            skipped = f"; {trials.skipped:,} have no match and are skipped" * bool(trials.skipped)
            verdict = f"yes: {queries:,.0f} queries of up to {trials.most_views} view(s){skipped}"
        except Unsupported as reason:
            verdict = f"no: {reason}"
        lines += textwrap.wrap(
            f"  {name}  {verdict}", 100, subsequent_indent=" " * 7, break_on_hyphens=False
        )
    return "\n".join(lines)
