"""Paths that may be local or `gs://`, and writes that a crash cannot leave half done."""

import contextlib
import csv
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from etils import epath

from reid_jax.errors import UserError, check_version, import_extra

os.environ.setdefault("EPATH_USE_TF", "false")  # Reach gs:// through gcsfs, not TensorFlow.

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike
LOCK = ".lock"


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> Path:
    if is_remote(path):
        import_extra("gcsfs", "gcs")
        return Path(path)
    return Path(os.path.abspath(os.path.expanduser(path)))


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
    try:
        # The built-in `open` is several times faster on small local files.
        with absolute(path).open("rb") if is_remote(path) else open(path, "rb") as file:
            if offset:
                file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise UserError(
            f"{path} cannot be read ({error.strerror}). Restore it, or correct its path."
        ) from error


@contextlib.contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Keep other processes out of a local folder. The lock ends with ours, however it dies."""
    if is_remote(folder):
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
