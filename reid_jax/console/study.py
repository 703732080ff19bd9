"""The fusion paper's user study: time and list length by step, with fusion and without."""

import collections
from statistics import mean

from reid_jax.console.service import NO_FUSION
from reid_jax.report.sections import Line, Plot, Section, Table
from reid_jax.retrieval.log import Log, decisions_in_force

ARMS = ("fusion", "no fusion")


def study_sections(log: Log) -> list[Section]:
    """A step is one confirmation, timed from the start or from the camera settled before it."""
    seconds, ranks = collections.defaultdict(list), collections.defaultdict(list)
    for search in log.studied():
        arm, since, step = ARMS[search["method"] == NO_FUSION], search["at"], 0
        for event in decisions_in_force(log.events(search["id"])):
            if event["kind"] == "confirm" and event["rank"]:
                step += 1
                seconds[arm, step].append(event["at"] - since)
                ranks[arm, step].append(event["rank"])
            since = since if event["kind"] == "reject" else event["at"]
    body = [
        [arm, step, len(times), f"{mean(times):.1f}", f"{mean(ranks[arm, step]):.1f}"]
        for (arm, step), times in sorted(seconds.items())
    ]
    steps = {arm: sorted(step for own, step in seconds if own == arm) for arm in ARMS}
    both = sorted(set(steps[ARMS[0]]) & set(steps[ARMS[1]]))
    ratio = [mean(seconds[ARMS[0], step]) / mean(seconds[ARMS[1], step]) for step in both]
    lengths = {arm: Line(steps[arm], [mean(ranks[arm, s]) for s in steps[arm]]) for arm in ARMS}
    return [
        Table("By step", ["arm", "step", "confirmations", "seconds", "list length"], body),
        Plot("Time with fusion over time without", "step", "ratio", {"": Line(both, ratio)}),
        Plot("List length: the rank that was confirmed", "step", "rank", lengths),
    ]
