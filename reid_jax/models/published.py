"""Published models and detectors by name, from their makers or the user's folder."""

import hashlib
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from reid_jax import files
from reid_jax.errors import UserError
from reid_jax.progress import note

FOLDER_VARIABLE = "REID_JAX_MODELS"
GITHUB = "https://github.com"


class Published(NamedTuple):
    repository: str
    revision: str
    file: str
    sha256: str
    megabytes: float
    trained_on: str
    licence: str
    figures: str  # As its makers give them.
    reproduced: str  # What we measured with this very file, if anything.
    host: str = "Hugging Face"  # Or GitHub, where the revision is a release.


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
        figures="rank-1 / mAP of 70.1 / 43.3 on Market-1501, unseen",
        **_TORCHREID,
    ),
    "osnet_x0_25_msmt17_combineall": Published(
        file="osnet_x0_25_msmt17_combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_"
        "labelsmooth_flip_jitter.pth",
        sha256="cf55163d78fc44c62c82f85ab62d39f10438679b5abe8c698ae08cfa84aa6e18",
        megabytes=9.3,
        figures="rank-1 / mAP of 59.9 / 31.0 on Market-1501, unseen",
        **_TORCHREID,
    ),
}
DETECTORS = {
    "yolox_nano": Published(
        repository="Megvii-BaseDetection/YOLOX",
        revision="0.1.1rc0",
        file="yolox_nano.onnx",
        sha256="c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
        megabytes=3.7,
        trained_on="COCO",
        licence="Apache-2.0",
        figures="mAP of 25.8 on COCO",
        reproduced="",
        host="GitHub",
    ),
}
DEFAULT, DETECTOR = "osnet_ain_x1_0_msmt17", "yolox_nano"


def path_of(name: str) -> Path:
    """Return where a model's file is kept, whether or not it is there yet."""
    folder = os.environ.get(FOLDER_VARIABLE) or files.cache_folder("models")
    return Path(folder).expanduser().absolute() / (PUBLISHED | DETECTORS)[name].file


def fetch(name: str) -> Path:
    """Return a model's file, checked. Only one that is not yet at hand needs the network."""
    model, path = (PUBLISHED | DETECTORS)[name], path_of(name)
    if path.exists():
        if not _is_whole(path, model):
            raise UserError(f"{path} is not the published {name}: its checksum differs. Remove it.")
        return path
    note(
        f"Downloading {name} ({model.megabytes} MB) from {model.repository} on {model.host}, into "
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
    if model.host == "GitHub":
        address = f"{GITHUB}/{model.repository}/releases/download/{model.revision}/{model.file}"
        path = Path(folder, model.file)
        with urllib.request.urlopen(address, timeout=30) as source, path.open("wb") as file:
            shutil.copyfileobj(source, file)
        return path
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    return Path(
        hf_hub_download(model.repository, model.file, revision=model.revision, local_dir=folder)
    )


def _is_whole(path: Path, model: Published) -> bool:
    return hashlib.sha256(files.read(path)).hexdigest() == model.sha256
