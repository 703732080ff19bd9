"""The paper's figures, to show beside ours."""

from reid_jax.evaluation.results import Row
from reid_jax.report.sections import Section, Table

# Table 3, the box alone on 100 people:
BOX_ALONE = {"CUHK01": 67.4, "CUHK03": 74.6, "Market-1501": 71.8}
# Table 4, with 100 clusters of which one is searched: accuracy, and milliseconds on a Titan Xp.
CASCADE = {
    "VIPeR": (88.3, 40.5),
    "CUHK01": (82.1, 43.0),
    "CUHK03": (91.0, 41.2),
    "Market-1501": (93.6, 49.9),
    "DukeMTMC-reID": (94.0, 58.8),
}
# Table 5, rank-1 on 100 test people.
COMPARISON = {
    "Li et al., 2014": {"VIPeR": 56.1, "CUHK01": 27.9, "CUHK03": 26.1},
    "Ahmed et al., 2015": {"VIPeR": 35.2, "CUHK01": 64.2, "CUHK03": 55.0},
    "Subramaniam et al., 2016": {"VIPeR": 68.7, "CUHK01": 81.2, "CUHK03": 72.3},
    "Qian et al., 2017": {"VIPeR": 44.7, "CUHK01": 79.6, "CUHK03": 82.4},
    "Guo and Cheung, 2018": {"VIPeR": 50.9, "CUHK01": 88.1, "CUHK03": 88.3},
    "the paper's cascade": {"VIPeR": 91.5, "CUHK01": 87.3, "CUHK03": 89.6},
}


def beside_published(benchmark: str, alone: Row, cascades: list[Row]) -> list[Section]:
    name = benchmark.partition(" ")[0].removesuffix("-NP")
    if name not in CASCADE:
        return []
    body = [["the box alone", f"{alone['rank1']:.1f}", BOX_ALONE.get(name, "")]]
    for row in cascades:
        if (row["method"], row.get("clusters"), row.get("searched")) == ("colour_cascade", 100, 1):
            body += [
                ["the cascade, 1 of 100 clusters", f"{row['rank1']:.1f}", CASCADE[name][0]],
                ["its milliseconds a query", f"{row['ms_per_query']:.1f}", CASCADE[name][1]],
            ]
    body += [
        [f"Table 5: {who}", "", rank1[name]] for who, rank1 in COMPARISON.items() if name in rank1
    ]
    note = "A cascade's accuracy cannot pass its shortlist's recall."
    return [Table("Rank-1 beside the paper", ["", "this run", "published"], body, note)]
