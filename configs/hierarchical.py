"""Colour clusters, and then a three-branch Siamese network.

    python -m reid_jax.main --config=configs/hierarchical.py    # Generated people; no download.
    python -m reid_jax.main --config=configs/hierarchical.py:small --config.data.root=DIR

Figures, run times and the paper's other experiments: docs/siamese-paper.md.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("hierarchical", recipe)
