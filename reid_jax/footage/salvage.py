"""Gets every frame that can be got from a PyAV stream, and marks where some were lost."""

import contextlib
from collections.abc import Iterator
from typing import Any

from reid_jax.errors import import_extra

MAX_FAILED_READS = 1000  # In a row. Then the rest of the file is given up.
SLACK_SECONDS = 1.0  # By which a video may end before its header says.


def decoded_frames(stream: Any) -> Iterator[Any]:
    """Yield the frames in the order shown, and None at each sign of damage."""
    av, is_avi, stamp = import_extra("av", "video"), _is_avi(stream), -1
    for packet in _packets(stream):
        if packet is None or packet.is_corrupt:
            yield None
        try:
            frames = [] if packet is None else stream.decode(packet)
        except av.FFmpegError:
            yield None
            continue
        for frame in frames:
            if is_avi:  # It stamps frames in the order stored, which is not the order shown.
                delay = stream.codec_context.reorder_depth
                frame.pts = stamp = stamp + 1 if frame.dts is None else frame.dts - delay
            yield from [None, frame] if frame.is_corrupt else [frame]


@contextlib.contextmanager
def logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect each error's level, source and text. Containers report damage only in the log."""
    log = import_extra("av", "video").logging
    level, skip_repeated = log.get_level(), log.get_skip_repeated()
    log.set_level(log.ERROR)
    log.set_skip_repeated(False)
    try:
        with log.Capture() as errors:
            yield errors
    finally:
        log.set_level(level)
        log.set_skip_repeated(skip_repeated)


def _packets(stream: Any) -> Iterator[Any]:
    """Yield the packets, and None where some are missing."""
    # AVI times a packet by counting those before it, so after a loss only its index knows.
    indexed = {e.pos + 8: e.timestamp for e in stream.index_entries} if _is_avi(stream) else {}
    packet, behind, reached = None, 0, 0
    for packet in _demuxed(stream):
        if packet is not None:
            if packet.pos in indexed:
                if indexed[packet.pos] - packet.dts != behind:
                    behind = indexed[packet.pos] - packet.dts
                    yield None
                packet.dts += behind
            reached = max(reached, (packet.dts or 0) + (packet.duration or 0))
        yield packet
    flush = import_extra("av", "video").Packet()  # An empty one brings out the frames held back.
    flush.time_base = stream.time_base
    yield flush
    # A header that does not count frames may give the length of the sound instead.
    promised = stream.frames and (stream.frames if _is_avi(stream) else stream.duration or 0)
    if packet is None or (promised - reached) * stream.time_base > SLACK_SECONDS:
        yield None


def _demuxed(stream: Any) -> Iterator[Any]:
    """Yield the packets that hold data, and None where the container fails or complains."""
    av, packets, failures = import_extra("av", "video"), stream.container.demux(stream), 0
    while failures < MAX_FAILED_READS:
        try:
            with logged_errors() as errors:
                packet = next(packets, None)
        except av.FFmpegError:
            packets, failures = stream.container.demux(stream), failures + 1
            yield None
            continue
        if errors:
            yield None
        if packet is None:
            return
        if packet.size:
            failures = 0
            yield packet


def _is_avi(stream: Any) -> bool:
    return stream.container.format.name == "avi"
