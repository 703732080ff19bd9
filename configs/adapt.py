"""Adapts a model to a data set's training images with their labels hidden, and scores the test.

    reid-jax run adapt --config.model=MODEL --config.data.root=DIR

Add --config.adapt.times=false to hide the times too. Figures and run times: docs/adapt.md.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("adapt", recipe)
