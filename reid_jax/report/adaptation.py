"""What an adaptation found: a sample of its people, and the times that they took."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reid_jax.data.dataset import Dataset
from reid_jax.features import Crops
from reid_jax.labels import codes, groups
from reid_jax.matching.people import People
from reid_jax.matching.travel import TravelTimes
from reid_jax.report.sections import Section, Strip, Strips, Table
from reid_jax.report.strips import thumbnail

SAMPLES, CROPS_SHOWN, ROUTES_SHOWN = 12, 14, 60


def findings(people: People, trained_on: np.ndarray, crops: Crops) -> dict[str, Any]:
    """Return plain values for `sections`. `trained_on` marks the crops that were learned from."""
    found = [rows for rows in groups(people.person) if trained_on[rows[0]]]
    found.sort(key=lambda rows: -people.confidence[rows].mean())
    samples, camera = [], codes(crops.camera)
    for rank in np.linspace(0, len(found) - 1, min(SAMPLES, len(found))).astype(int):
        rows = found[rank][np.argsort(camera[found[rank]], kind="stable")]
        shown = rows[np.linspace(0, len(rows) - 1, min(CROPS_SHOWN, len(rows))).astype(int)]
        label = f"{len(rows)} crops, {len(set(camera[rows]))} cameras"
        samples.append({"label": label, "rows": shown.tolist()})
    journeys = []
    if people.travel:  # Its own counts are of the smaller groups that it was learned from.
        of_people = TravelTimes.of_people(crops, people.person).journeys()
        journeys = [j for j in of_people if (j.start, j.end) in people.travel.tables]
    return {
        "people": len(found),
        "crops": int(trained_on.sum()),
        "samples": samples,
        "journeys": [journey._asdict() for journey in journeys],
    }


def sections(found: dict[str, Any], dataset: Dataset) -> list[Section]:
    def pictures(rows: Sequence[int]) -> list[bytes]:
        return [thumbnail(dataset.folder.open(path)) for path in dataset.records.path[rows]]

    strips = [Strip(each["label"], (), pictures(each["rows"]), ()) for each in found["samples"]]
    shown: list[Section] = [Strips("People found, from the surest to the least sure", strips)]
    # Each pair of cameras once, in the direction that most people walk.
    routes = [
        j
        for j in found["journeys"]
        if (j["median"], j["start"]) > (-j["median"], j["end"]) and j["start"] != j["end"]
    ]
    routes.sort(key=lambda journey: -journey["people"])
    if routes:
        header = ("from", "to", "people", "median", "the middle half")
        rows = [
            (
                j["start"],
                j["end"],
                j["people"],
                f"{j['median']:z.0f}",
                f"{j['lower_quartile']:z.0f} to {j['upper_quartile']:z.0f}",
            )
            for j in routes[:ROUTES_SHOWN]
        ]
        note = "The busiest routes. A negative time means that the second camera saw them first."
        shown.append(Table("Travel times that it learned, in seconds", header, rows, note))
    return shown
