"""VIPeR and CUHK01: two cameras each, and no fixed split."""

import re

from reid_jax import files
from reid_jax.data.dataset import Dataset, Folder
from reid_jax.data.layouts.listing import parsed_images
from reid_jax.data.records import Record, Records

VIPER_NAME = re.compile(r"(?P<person>\d+)_\d+\.")
CUHK01_NAME = re.compile(r"(?P<person>\d{4})00(?P<shot>[1-4])\.")


def read_viper(root: files.Path) -> Dataset | None:
    cameras = ("cam_a", "cam_b")
    # Anyone may call their cameras this, so VIPeR's bitmaps must be there too.
    if not all(any((root / camera).glob("[0-9][0-9][0-9]_*.bmp")) for camera in cameras):
        return None
    records = Records.of(
        Record(f"{camera}/{path}", name["person"], camera)
        for camera in cameras
        for path, name in parsed_images(root / camera, VIPER_NAME, "000_45.bmp")
    )
    return Dataset("VIPeR", Folder(str(root)), records)


def read_cuhk01(root: files.Path) -> Dataset | None:
    folder = root if root.name == "campus" else root / "campus"
    if not any(folder.glob("[0-9][0-9][0-9][0-9]001.png")):
        return None
    records = Records.of(
        Record(path, name["person"], "1" if name["shot"] in "12" else "2")
        for path, name in parsed_images(folder, CUHK01_NAME, "0001001.png")
    )
    return Dataset("CUHK01", Folder(str(folder)), records)
