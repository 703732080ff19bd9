"""An operator's confirmations and rejections, as pairs of crops that are known."""

import itertools
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from reid_jax.features import Crops
from reid_jax.retrieval.log import Log, decisions_in_force


class KnownPairs(NamedTuple):
    """Rows, as [pairs, 2]."""

    same: np.ndarray
    different: np.ndarray


def known_pairs(logs: Iterable[str], crops: Crops, ids: np.ndarray) -> KnownPairs:
    """Read those of the logs that exist. Decisions on crops that are not here are passed over.

    A search's query and its confirmed crops are one person, and its rejected crops are not them.
    """
    row_of = dict(zip(ids.tolist(), itertools.count()))
    checksums = () if crops.checksum is None else crops.checksum.tolist()
    uploaded = {checksum: row for row, checksum in enumerate(checksums) if checksum}
    same: list[tuple[int, int]] = []
    different: list[tuple[int, int]] = []
    for log in map(Log, filter(os.path.exists, logs)):
        for search in log.queries():
            query = row_of.get(search["crop"], uploaded.get(search["checksum"]))
            rows: dict[str, list[int]] = {"confirm": [] if query is None else [query], "reject": []}
            for event in decisions_in_force(log.events(search["id"])):
                if event["crop"] in row_of:
                    rows[event["kind"]].append(row_of[event["crop"]])
            same += itertools.combinations(rows["confirm"], 2)
            different += itertools.product(rows["confirm"], rows["reject"])
    # An operator may reject the query's own crop, merely to clear it from the list.
    distinct = (sorted({pair for pair in each if pair[0] != pair[1]}) for each in (same, different))
    return KnownPairs(*(np.array(pairs, int).reshape(-1, 2) for pairs in distinct))
