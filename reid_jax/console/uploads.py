"""Uploads are read and decoded one request at a time, so that memory stays bounded."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import UploadFile

from reid_jax.footage.scenes import Upload

# Always the same thread, since each would keep hold of the memory that it had used.
_decoder = ThreadPoolExecutor(1, "uploads")


async def in_turn[T](work: Callable[[], T]) -> T:
    """Waiting takes no thread, so clicks are answered meanwhile."""
    return await asyncio.wrap_future(_decoder.submit(work))


def read(file: UploadFile) -> Upload:
    return Upload(file.filename or "The upload", file.file.read())
