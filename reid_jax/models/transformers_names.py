"""A ViT's weights as Hugging Face's transformers names them, renamed to timm's names."""

import numpy as np

from reid_jax.models.torch_file import StateDict

RENAMED = {
    "vit.embeddings.cls_token": "cls_token",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.layernorm": "norm",
    "vit.encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}
QUERY = "attention.attention.query"


def with_timm_names(weights: StateDict) -> StateDict:
    """Other weights pass as they are."""
    if "vit.embeddings.cls_token" not in weights:
        return weights
    renamed = {}
    for key, array in weights.items():
        for theirs, ours in RENAMED.items():
            key = key.replace(theirs, ours)
        renamed[key] = array
    for key in [key for key in renamed if QUERY in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace(QUERY, "attn.qkv")] = np.concatenate(parts)
    return renamed
