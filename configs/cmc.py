"""Single query against the whole gallery: CMC, mAP and mINP, as re-ID papers report them.

    python -m reid_jax.main --config=configs/cmc.py:small --config.data.root=DIR

Add --config.eval.rerank for k-reciprocal re-ranking, and --config.eval.single_shot for CUHK03's
kind of gallery. Figures and run times: docs/results.md.
The hyperparameters are in the recipe's file, such as recipes/small.toml.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("cmc", recipe)
