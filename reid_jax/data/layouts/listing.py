"""DistanceBlock folders in a fixed order, without the litter that operating systems leave."""

import os
import re
from collections.abc import Iterator

from reid_jax import files
from reid_jax.data.images import is_image
from reid_jax.errors import UserError


def names(folder: files.Path) -> list[str]:
    # Making a path object for each of 100,000 local files would take most of the time.
    found = (f.name for f in folder.iterdir()) if files.is_remote(folder) else os.listdir(folder)
    return sorted(name for name in found if not name.startswith(".") and name != "__MACOSX")


def subfolders(folder: files.Path) -> list[files.Path]:
    others = (folder / name for name in names(folder) if not is_image(name))
    return [child for child in others if child.is_dir()]


def parsed_images(folder: files.Path, pattern: re.Pattern[str], example: str) -> Iterator[re.Match]:
    """Match each image's name against a layout's pattern. A match's `string` is the name."""
    for name in filter(is_image, names(folder)):
        match = pattern.match(name)
        if not match:
            raise UserError(f"{folder / name} is not named like {example}. Rename or move it.")
        yield match
