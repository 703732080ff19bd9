"""The studies of Navaneet et al.: m-loss, its weight, camera order, and more, over three seeds.

    python -m reid_jax.main --config=configs/studies.py:features --config.data.features=FILE

Choose among them with --config.studies.names=m_loss,m_weight. Figures: docs/fusion-paper.md.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("studies", recipe)
