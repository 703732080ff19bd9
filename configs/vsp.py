"""The Variable Set Protocol of Navaneet et al.: any set of cameras queries all the others.

    python -m reid_jax.main --config=configs/vsp.py:small --config.data.root=DIR

It reuses what configs/fsp.py trained in the same workdir. Figures: docs/results.md.
The hyperparameters are in the recipe's file, such as recipes/small.toml.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("vsp", recipe)
