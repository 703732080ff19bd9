"""The Fixed Set Protocol of Navaneet et al.: one gallery, searched with more and more views.

    python -m reid_jax.main --config=configs/fsp.py    # Generated people; no download.
    python -m reid_jax.main --config=configs/fsp.py:small --config.data.root=DIR

Figures and run times: docs/results.md.
The hyperparameters are in the recipe's file, such as recipes/small.toml.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("fsp", recipe)
