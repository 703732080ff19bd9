"""Paths that may be local or `gs://`, and writes that a crash cannot leave half done."""

import contextlib
import csv
import hashlib
import io
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from reid_jax import buckets
from reid_jax.errors import UserError, check_version

os.environ.setdefault("EPATH_USE_TF", "false")  # Reach gs:// through gcsfs, not TensorFlow.

type Path = epath.Path
PathLike = str | os.PathLike
LOCK = ".lock"
VISIBLE_SECONDS = 90.0  # NFS trusts what it knows of a folder for up to 60, by default.


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> Path:
    if is_remote(path):
        buckets.filesystem()
        return epath.Path(path)
    return epath.Path(os.path.abspath(os.path.expanduser(path)))


def cache_folder(name: str) -> Path:
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "reid-jax" / name


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Any]:
    """Open a binary file that takes the place of `path` once it is whole."""
    target = absolute(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, offset: int = 0, length: int = -1) -> bytes:
    with _reading(path):
        if is_remote(path):  # One request, where opening it as a file would take three.
            end = None if length < 0 else offset + length
            return buckets.filesystem().cat_file(os.fspath(path), offset or None, end)
        with open(path, "rb") as file:  # Several times faster than a Path's, on small files.
            if offset:
                file.seek(offset)
            return file.read(length)


def local_copy(path: PathLike, folder: Path) -> str:
    """Return a local file as it is. Copy a bucket's into `folder`, once for all of a host."""
    if not is_remote(path):
        return os.fspath(path)
    copy = os.path.join(folder, os.path.basename(path))
    if not os.path.exists(copy):
        import filelock

        os.makedirs(folder, 0o700, exist_ok=True)
        with filelock.FileLock(copy + LOCK):
            if not os.path.exists(copy):
                with _reading(path), absolute(path).open("rb") as source, replacing(copy) as file:
                    shutil.copyfileobj(source, file, 2**25)
    return copy


@contextlib.contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise UserError(
            f"{path} cannot be read ({cause}). Restore it, or correct its path."
        ) from error


def await_visible(path: Path) -> None:
    """Wait for a file that another host has written."""
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"This host cannot see {path}, which another has written. "
                "Give a --workdir that all hosts share."
            )
        # NFS remembers "not found" until it sees the folder change, and opening one makes it look.
        for folder in reversed(path.parents):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()
        time.sleep(0.05)


@contextlib.contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Keep other processes out of a folder. The lock ends with ours, however it dies."""
    if is_remote(folder):
        with buckets.locked(os.fspath(folder / LOCK), busy):
            yield
        return
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(busy) from None
    with lock:
        yield


def write(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: PathLike, content: object) -> None:
    write(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: PathLike, version: int) -> dict[str, Any]:
    """Read one of the project's JSON files, refusing a format newer than `version`."""
    try:
        content = json.loads(absolute(path).read_bytes())
        check_version(path, content["format_version"], version)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged or was not written by reid-jax ({error}). Restore or remove it."
        ) from error
    return content


FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV. An apostrophe keeps spreadsheets from running text as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue()


def digest(*parts: object) -> str:
    """Return a short, stable hash of buffers and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True)
        hasher.update(hashlib.sha256(data.encode() if isinstance(data, str) else data).digest())
    return hasher.hexdigest()[:16]
