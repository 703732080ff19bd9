"""Scores features from any extractor: the `score` verb, and `reid_jax.score`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from reid_jax import files
from reid_jax.errors import UserError, check_choice
from reid_jax.evaluation import results
from reid_jax.evaluation.coverage import CameraCoverage
from reid_jax.evaluation.protocols import PROTOCOLS, Rules, Unsupported
from reid_jax.evaluation.results_file import results_content
from reid_jax.evaluation.units import as_scored
from reid_jax.evaluation.unused_columns import columns_of, read_by, unused_notes
from reid_jax.features import FeatureSet
from reid_jax.matching.methods import (
    GRUS,
    POOLING,
    check_names,
    check_usable,
    method_named,
    shortfalls,
)

USUAL_PROTOCOLS = ("cmc", "fsp", "vsp")


def score(
    features: files.PathLike | Mapping[str, Any],
    protocols: Sequence[str] = (),
    methods: Sequence[str] = POOLING,
    *,
    rerank: bool = False,
    normalize: bool = False,
    seed: int = 0,
    **rules: Any,
) -> dict[str, Any]:
    """Return the content of a results file for a feature file, or for arrays named as in one.

    By default it runs whichever of CMC, FSP and VSP the data allows, and notes why not the rest.
    `rules` are the fields of `Rules`.
    """
    options = {"rerank": rerank, "normalize": normalize, "seed": seed, **rules}
    return score_with_sums(features, protocols, methods, **options)[0]


def score_with_sums(
    features: files.PathLike | Mapping[str, Any],
    protocols: Sequence[str] = (),
    methods: Sequence[str] = POOLING,
    **options: Any,
) -> tuple[dict[str, Any], results.SumsByMethod]:
    """Return `score`'s results, and the sums by person, from which any two methods pair up."""
    rerank, normalize = options.pop("rerank", False), options.pop("normalize", False)
    seed = options.pop("seed", 0)
    for name in protocols:
        check_choice("protocol", name, PROTOCOLS)
    check_names(methods)
    if set(methods) & set(GRUS):
        raise UserError(
            "The GRUs need training: reid-jax run fsp:features --config.data.features=FILE"
        )
    if rerank and protocols and not set(protocols) & set(results.ONE_VIEW_PROTOCOLS):
        raise UserError("Re-ranking applies to the cmc protocol. Add it, or leave re-ranking out.")
    if seed < 0:
        raise UserError(f"The seed is {seed}; it must be 0 or more.")
    settings = Rules(**options)
    data = (
        FeatureSet.from_arrays(features)
        if isinstance(features, Mapping)
        else FeatureSet.load(features)
    )
    notes = list(data.notes)
    data = as_scored(data, settings, seed, notes.append, normalize)
    coverage = CameraCoverage.of(data.labelled("query"), data.labelled("gallery"))
    chosen = {name: method_named(name) for name in methods}
    check_usable(chosen, data["gallery"])

    all_trials = []
    notes += shortfalls(chosen, data.training(held_out=False))
    for name in dict.fromkeys(protocols or USUAL_PROTOCOLS):
        try:
            all_trials.append(PROTOCOLS[name](coverage, settings, seed))
        except Unsupported as reason:
            if protocols or name == "cmc":
                raise UserError(f"{data.name}: {reason}") from None
            notes.append(f"{name.upper()} was left out. {reason}")
    sums = results.evaluate(data, all_trials, chosen, rerank, notes.append)
    notes += unused_notes(columns_of(data) - read_by(chosen.values()))
    config = {"methods": methods, "rerank": rerank, "normalize": normalize, "seed": seed}
    meta = {
        "config": config | dataclasses.asdict(settings),
        "data": data.name,
        "notes": notes,
        "skipped_queries": max(trials.skipped for trials in all_trials),
    }
    return results_content(results.rows(sums, rerank), meta, summary=results.summary(sums)), sums
