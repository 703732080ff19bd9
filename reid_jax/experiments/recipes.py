"""Recipes: the word after the colon in `--config=configs/fsp.py:small`.

Each lists the settings in which it differs from the defaults of `Config`.
"""

from typing import Any

Recipe = dict[str, dict[str, Any]]

_MODERN = {"schedule": "cosine", "warmup": 0.1, "weight_decay": 0.05, "flip_average": True}
_SHORT_FUSION = {"steps": 2_000}
_PUBLISHED_BACKBONE = {
    "head": "dense",
    "unit_length": False,
    "triplet": "none",
    "label_smoothing": 0.0,
    "dropout": 0.5,
    "augment": {"crop": 0.89},
}

RECIPES: dict[str, Recipe] = {
    "demo": {
        "data": {"held_out": 0.15},
        "backbone": {
            **_MODERN,
            "trunk": "tiny",
            "size": (64, 32),
            "people_per_batch": 8,
            "steps": 1_000,
            "learning_rate": 4e-3,
            "augment": {"shift": 0.03, "colour": 0.2},
        },
        "fusion": {"steps": 300, "width": 128, "batch_size": 32},
    },
    "small": {
        "data": {"held_out": 0.1},
        "backbone": {
            **_MODERN,
            "trunk": "resnet18",
            "weights": "timm/resnet18.tv_in1k",
            "size": (128, 64),
            "last_stride": 1,
            "steps": 3_000,
            "learning_rate": 8e-4,
            "augment": {"shift": 0.04, "colour": 0.1, "erase": 0.5},
        },
        "fusion": _SHORT_FUSION,
    },
    "paper": {
        "backbone": {**_PUBLISHED_BACKBONE, "weights": "timm/resnet50.tv_in1k"},
        "fusion": {"standardise": False},
    },
    "alexnet": {
        "backbone": {**_PUBLISHED_BACKBONE, "trunk": "alexnet", "size": (227, 227)},
        "fusion": {"standardise": False},
    },
    # The Bag of Tricks (arXiv:1903.07071), with AdamW, a cosine schedule, a soft margin, colour
    # and scale jitter, and mirrored test crops.
    "strong": {
        "backbone": {
            **_MODERN,
            "weights": "timm/resnet50.tv_in1k",
            "last_stride": 1,
            "steps": 14_000,
            "learning_rate": 3.5e-4,
            "augment": {"shift": 0.04, "zoom": 0.1, "colour": 0.15, "erase": 0.5},
        },
        "fusion": _SHORT_FUSION,
    },
    "vit": {
        "backbone": {
            **_MODERN,
            "trunk": "dinov2_base",
            "weights": "timm/vit_base_patch14_dinov2.lvd142m",
            "size": (252, 126),
            "steps": 12_000,
            "learning_rate": 2e-5,
            "augment": {"shift": 0.04, "zoom": 0.1, "colour": 0.15, "erase": 0.5},
        },
        "fusion": _SHORT_FUSION,
    },
    "features": {"fusion": _SHORT_FUSION},
}

_BOX = {
    "schedule": "cosine",
    "warmup": 0.05,
    "muon": True,
    "directed": True,
    "learning_rate": 5e-3,
    "weight_decay": 0.1,
    "augment": {"shift": 0.02, "zoom": 0.04, "colour": 0.1},
}

# For configs/hierarchical.py, where a recipe sizes the Siamese network's training.
SIAMESE_RECIPES: dict[str, Recipe] = {
    "demo": {
        **RECIPES["demo"],
        "siamese": {**_BOX, "steps": 400, "people_per_batch": 8, "learning_rate": 1e-3},
        "cascade": {"backbone": "train", "sweep": ()},
    },
    "small": {"data": {"test_people": 100}, "siamese": {**_BOX, "steps": 2_500}},
    "paper": {
        "data": {"test_people": 100},
        "siamese": {
            "steps": 80_000,
            "schedule": "constant",
            "learning_rate": 0.01,
            "l2": 5e-4,
            "loss": "pairs",
            "stop_below": 1e-4,
            "augment": {"flip": 0.0, "shift": 0.02},
        },
        "cascade": {"clusters": 100},
    },
}
