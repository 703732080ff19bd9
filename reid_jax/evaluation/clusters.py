"""How well crops have been grouped into people."""

from typing import NamedTuple

import numpy as np


class BCubed(NamedTuple):
    precision: float
    recall: float
    f: float
    found: int  # The number of groups.
    people: int


def bcubed(group: np.ndarray, person: np.ndarray) -> BCubed:
    """Average over crops the share of its group that is its person, and the other way round.

    This is BCubed, by Bagga and Baldwin. Both arrays hold any labels, one for each crop.
    """
    group, person = (np.unique(each, return_inverse=True)[1] for each in (group, person))
    cell = np.unique(group * len(group) + person, return_inverse=True)[1]
    both, in_group, of_person = (np.bincount(each)[each] for each in (cell, group, person))
    precision, recall = float((both / in_group).mean()), float((both / of_person).mean())
    f = 2 * precision * recall / (precision + recall)
    return BCubed(precision, recall, f, int(group.max()) + 1, int(person.max()) + 1)
