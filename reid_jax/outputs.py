"""The one rule for what a verb writes.

An output is whole or absent. It never replaces an input or a file of another kind, and the same
command works again after an interruption.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from reid_jax import files
from reid_jax.errors import UserError

SCRATCH = ".partial"  # Hidden, so that no reader takes what a killed command left for data.
MOVING = ".moving"  # Lists what is on its way out of the scratch folder.


class Kind(NamedTuple):
    name: str
    mark: bytes  # A pattern that only the first bytes of such a file match.


FEATURES = Kind("a feature file", rb"^PK.{28}format_version\.npy")
RESULTS = Kind("a results file", rb'^{\s*"format_version": \d+,\s*"rows"')
STRIP = Kind("a strip", rb"^\x89PNG.*Software\0reid-jax")
LOG = Kind("a console log", rb"^SQLite format 3\0.{44}\0\0\0[^\0]")  # With a version of its own.


def check(output: files.PathLike | None, kind: Kind, *inputs: files.PathLike | None) -> None:
    """Refuse, before any work, an output file that would destroy anything but its own kind."""
    if not output or not (path := files.absolute(output)).exists():
        return
    if os.path.realpath(path) in (os.path.realpath(files.absolute(i)) for i in inputs if i):
        raise UserError(
            f"{output} is also an input, and would be overwritten. Choose another name."
        )
    is_file = not path.is_dir() if files.is_remote(path) else os.path.isfile(path)
    head = files.read(path, length=128) if is_file else None
    if head is None or (head and not re.search(kind.mark, head, re.DOTALL)):
        raise UserError(
            f"{output} exists and is not {kind.name} from reid-jax, so it will not be overwritten. "
            "Choose another name, or remove it."
        )


@contextlib.contextmanager
def filling(out: files.Path) -> Iterator[files.Path]:
    """Give a folder to write in, whose content moves to the empty `out` once it is whole.

    It lies inside `out`, which may be a mount point and so cannot be replaced itself.
    """
    scratch, is_new = out / SCRATCH, not out.exists()
    ours = {SCRATCH, *_moving(scratch)}
    if not is_new and (not out.is_dir() or any(each.name not in ours for each in out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another --out.")
    with files.locked(scratch, f"Another command is writing {out}. Choose another --out."):
        try:
            _clear(scratch)
            yield scratch
            names = [each.name for each in scratch.iterdir() if each.name != files.LOCK]
            files.write(scratch / MOVING, "/".join(names))
            for name in names:
                (scratch / name).replace(out / name)
            (scratch / MOVING).unlink()
        finally:
            _clear(scratch)
            scratch.rmtree(missing_ok=True)
            if is_new and out.exists() and not any(out.iterdir()):
                out.rmdir()


def _moving(scratch: files.Path) -> list[str]:
    return (scratch / MOVING).read_text().split("/") if (scratch / MOVING).exists() else []


def _clear(scratch: files.Path) -> None:
    """Remove all that an unfinished command wrote, also what it had begun to move out."""
    if not scratch.exists():  # A bucket has no empty folders.
        return
    moved = [each for each in scratch.parent.iterdir() if each.name in _moving(scratch)]
    for path in (*moved, *scratch.iterdir()):
        if path.is_dir():
            path.rmtree()
        elif path.name != files.LOCK:
            path.unlink(missing_ok=True)
