"""Published models by name, from their makers' Hugging Face repositories or the user's folder."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.progress import note

FOLDER_VARIABLE = "REID_JAX_MODELS"


class Published(NamedTuple):
    repository: str
    revision: str
    file: str
    sha256: str
    megabytes: float
    trained_on: str
    licence: str
    figures: str  # Rank-1 / mAP, as its makers give them.
    reproduced: str  # What we measured with this very file, if anything.


_TORCHREID = {
    "repository": "kaiyangzhou/osnet",
    "revision": "a5c5cc037c24235cda3b21085b93ad77c9616224",
    "trained_on": "MSMT17",  # All of it, its test people too.
    "licence": "MIT; its training data is for research only",
    "reproduced": "",
}
PUBLISHED = {
    "osnet_ain_x1_0_msmt17": Published(
        file="osnet_ain_x1_0_msmt17_256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_"
        "labsmth_flip_jitter.pth",
        sha256="8a07e8da38946f7cee37f4561617bf8b6d2fe8f3a4027852893ea092e46d919f",
        megabytes=17.3,
        figures="70.1 / 43.3 on Market-1501, unseen",
        **_TORCHREID,
    ),
    "osnet_x0_25_msmt17_combineall": Published(
        file="osnet_x0_25_msmt17_combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_"
        "labelsmooth_flip_jitter.pth",
        sha256="cf55163d78fc44c62c82f85ab62d39f10438679b5abe8c698ae08cfa84aa6e18",
        megabytes=9.3,
        figures="59.9 / 31.0 on Market-1501, unseen",
        **_TORCHREID,
    ),
}
DEFAULT = "osnet_ain_x1_0_msmt17"


def path_of(name: str) -> Path:
    """Return where a model's file is kept, whether or not it is there yet."""
    folder = os.environ.get(FOLDER_VARIABLE) or files.cache_folder("models")
    return Path(folder).expanduser().absolute() / PUBLISHED[name].file


def fetch(name: str) -> Path:
    """Return a model's file, checked. Only one that is not yet at hand needs the network."""
    model, path = PUBLISHED[name], path_of(name)
    if path.exists():
        if not _is_whole(path, model):
            raise UserError(f"{path} is not the published {name}: its checksum differs. Remove it.")
        return path
    note(
        f"Downloading {name} ({model.megabytes} MB) from {model.repository} on Hugging Face, into "
        f"{path.parent}. It was trained on {model.trained_on}. Licence: {model.licence}."
    )
    mend = f"Try again, or put {model.file} in a folder and name that in {FOLDER_VARIABLE}."
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as scratch:
        try:
            download = _download(model, scratch)
        except Exception as error:  # The hub's client passes on its HTTP library's errors too.
            raise UserError(f"Cannot download {name} ({type(error).__name__}). {mend}") from error
        if not _is_whole(download, model):
            raise UserError(f"The download of {name} has a wrong checksum, and was dropped. {mend}")
        download.replace(path)
    return path


def _download(model: Published, folder: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    return Path(
        hf_hub_download(model.repository, model.file, revision=model.revision, local_dir=folder)
    )


def _is_whole(path: Path, model: Published) -> bool:
    return hashlib.sha256(files.read(path)).hexdigest() == model.sha256
