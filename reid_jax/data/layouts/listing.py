"""Lists folders in a fixed order, and says why a file that a reader passed over is left out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reid_jax import files
from reid_jax.data.images import is_image
from reid_jax.errors import UserError

LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "$RECYCLE.BIN")
HIDDEN = re.compile(rf"(^|/)(\.|({'|'.join(map(re.escape, LITTER))})(/|$))")


def subfolders(folder: files.Path) -> list[files.Path]:
    return [folder / name for name in _entries(folder)[1] if not HIDDEN.search(name)]


def paths_below(folder: files.Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the path of every file at any depth, a folder's own before its subfolders'.

    A folder that cannot be entered, being locked or a link to one above it, ends in a slash.
    """
    above = (*above, os.path.realpath(folder))
    names, children = _entries(folder)
    yield from names
    for name in children:
        child = folder / name
        locked = not (files.is_remote(child) or os.access(child, os.R_OK | os.X_OK))
        closed = locked or os.path.realpath(child) in above
        yield from (f"{name}/{path}" for path in ([""] if closed else paths_below(child, above)))


def images_below(folder: files.Path) -> list[str]:
    return [path for path in paths_below(folder) if is_image(path) and not HIDDEN.search(path)]


def parsed_images(
    folder: files.Path, pattern: re.Pattern[str], example: str
) -> Iterator[tuple[str, re.Match]]:
    """Yield each image's path below the folder, and its name matched to a layout's pattern."""
    for path in images_below(folder):
        match = pattern.match(os.path.basename(path))
        if not match:
            raise UserError(f"{folder / path} is not named like {example}. Rename or move it.")
        yield path, match


def by_reason(passed_over: Iterable[str]) -> dict[str, list[str]]:
    """Group the paths that a reader did not take."""
    reasons = defaultdict(list)
    for path in passed_over:
        if HIDDEN.search(path):
            reason = "hidden or system file(s)"
        elif path.endswith("/"):
            reason = "folder(s) that cannot be entered"
        elif is_image(path):
            reason = "image(s) outside the layout"
        else:
            reason = "file(s) of another kind"
        reasons[reason].append(path)
    return reasons


def _entries(folder: files.Path) -> tuple[list[str], list[str]]:
    """Return the names of a folder's files, and of its subfolders."""
    if files.is_remote(folder):  # Asking about each image would take a request of its own.
        entries = [(f.name, not is_image(f.name) and f.is_dir()) for f in folder.iterdir()]
    else:  # Making a path object for each of 100,000 files would take most of the time.
        entries = [(entry.name, entry.is_dir()) for entry in os.scandir(folder)]
    entries.sort()
    return [n for n, is_dir in entries if not is_dir], [n for n, is_dir in entries if is_dir]
