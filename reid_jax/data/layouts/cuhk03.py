"""CUHK03: the release `.mat`, with the 767/700 split of Zhong et al. (2017)."""

import numpy as np
from PIL import Image

from reid_jax import files
from reid_jax.data import images
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError
from reid_jax.progress import note

PROTOCOL = "cuhk03_new_protocol_config_{}.mat"
BOXES = ("detected", "labeled")
RELEASES = ("cuhk-03.mat", "cuhk03_release/cuhk-03.mat")


def read(path: files.Path) -> Dataset | None:
    """Read the detector's boxes, or the drawn ones if `path` is the `labeled` split file."""
    named = [boxes for boxes in BOXES if path.name == PROTOCOL.format(boxes)]
    root = path.parent if named or path.name == RELEASES[0] else path
    release = next((root / name for name in RELEASES if (root / name).exists()), None)
    present = named or [boxes for boxes in BOXES if (root / PROTOCOL.format(boxes)).exists()]
    if release is None and not present:
        return None
    if release is None:
        raise UserError(f"{root} has CUHK03's split but not its images. Add {RELEASES[0]}.")
    boxes = (present or BOXES)[0]
    folder = _unpack(release, boxes)
    protocol = root / PROTOCOL.format(boxes)
    if present:
        records = read_protocol(protocol)
    else:
        records = Records.of(_record(image.name) for image in sorted(folder.glob("*.png")))
    sources = str(release), str(protocol)
    return Dataset(f"CUHK03 ({boxes})", Folder(str(folder)), records, sources=sources)


def read_protocol(path: files.Path) -> Records:
    import scipy.io

    with path.open("rb") as file:
        protocol = scipy.io.loadmat(file, squeeze_me=True)
    return Records.of(
        _record(str(protocol["filelist"][index - 1]), split)
        for split in ("train", "query", "gallery")
        for index in np.atleast_1d(protocol[f"{split}_idx"])
    )


def _record(name: str, split: str = "") -> Record:
    """Parse PAIR_PERSON_SIDE_SHOT.png. As in the 767/700 protocol, the side is the camera."""
    pair, person, side, _ = name.split("_")
    return Record(name, f"{pair}_{person}", side, split)


def _unpack(release: files.Path, boxes: str) -> files.Path:
    """Write the images as PNG files in the user's cache, once."""
    import h5py

    stat = release.stat()
    folder = files.cache_folder("cuhk03") / files.digest(
        str(release), stat.length, stat.mtime, boxes
    )
    if (folder / "done").exists():
        return folder
    note(f"Unpacking {release} to {folder}")
    try:
        with release.open("rb") as file, h5py.File(file) as mat:
            for pair, cell in enumerate(mat[boxes][0], 1):
                for (shot, person), reference in np.ndenumerate(mat[cell][:]):
                    if mat[reference].ndim == 3:  # Not everyone has all ten shots.
                        name = f"{pair}_{person + 1:03}_{shot // 5 + 1}_{shot + 1:02}.png"
                        image = Image.fromarray(mat[reference][:].T)
                        files.write(folder / name, images.encode(image, "PNG"))
    except (OSError, KeyError) as error:
        raise UserError(f"{release} is not CUHK03's release ({error}). Copy it again.") from error
    files.write(folder / "done", "")
    return folder
