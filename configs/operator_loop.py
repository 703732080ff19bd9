"""The deployment loop of Navaneet et al., with a simulated operator: wrong crops per camera.

    python -m reid_jax.main --config=configs/operator_loop.py:features --config.data.features=FILE

Try --config.operator.wrong_clicks=0.1 or --config.operator.pages=2. Figures: docs/adaptive.md.
"""

from ml_collections import ConfigDict

from reid_jax.experiments.config import base_config


def get_config(recipe: str = "") -> ConfigDict:
    return base_config("operator_loop", recipe)
