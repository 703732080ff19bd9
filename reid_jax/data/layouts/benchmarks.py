"""Tells a published data set by its size. Folders cannot: many data sets copy Market-1501's."""

from reid_jax.data.records import Records

# By the numbers of images (junk aside), of queries, and of people who can be sought.
BENCHMARKS = {
    (32_217, 3_368, 750): "Market-1501",
    (19_281, 3_368, 750): "Market-1501 (test set)",
    (36_411, 2_228, 702): "DukeMTMC-reID",
    (14_097, 1_400, 700): "CUHK03-NP (detected)",
    (14_096, 1_400, 700): "CUHK03-NP (labeled)",
    (51_035, 1_678, 200): "VeRi-776",
    (1_282_116, 114_493, 626): "MARS",  # Its queries are in its gallery too.
    # These come with no split.
    (1_264, 0, 632): "VIPeR",
    (3_884, 0, 971): "CUHK01",
    (14_097, 0, 1_467): "CUHK03 (detected)",
    (14_096, 0, 1_467): "CUHK03 (labeled)",
}


def recognised(records: Records) -> str:
    """Return the name of the published data set that these are the whole of, if any."""
    query = records.split == "query"
    sought = set(records.person[query | (records.split == "")].tolist())
    return BENCHMARKS.get((len(records), int(query.sum()), len(sought)), "")
