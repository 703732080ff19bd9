"""The one video decoder. It gives each frame its own time, and reads on past damage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reid_jax.errors import UserError, import_extra, listed
from reid_jax.footage.salvage import decoded_frames, logged_errors

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".dav", ".h264", ".264", ".h265", ".hevc"),
)
HELD_BACK = 6  # Frames that a decoder may reorder. A loss can show this long after its cause.
PROBED = 250  # Frames that FFmpeg may read ahead on opening a file, and meet damage in.


@dataclass(frozen=True)
class Frame:
    number: int  # From 0. Frames that were lost to damage keep their numbers.
    time: float  # Seconds since the video began.
    size: tuple[int, int]  # Width and height in square pixels, before any turn.
    decoded: Any

    def pixels(self, max_height: float = np.inf) -> np.ndarray:
        """Return what a player shows, as uint8 RGB [height, width, 3], shrunk if it is too tall."""
        turns = round(self.decoded.rotation / 90)
        scale = min(1, max_height / self.size[1 - turns % 2])
        width, height = (round(side * scale) for side in self.size)
        rgb = self.decoded.to_ndarray(format="rgb24", width=width, height=height)
        return np.ascontiguousarray(np.rot90(rgb, turns))


@dataclass
class Damage:
    start: float
    stop: float | None = None  # None if nothing after it could be read.
    lost_frames: int = 0

    def __str__(self) -> str:
        if self.stop is None:
            return f"from {self.start:.1f} s to its end"
        lost = f" ({self.lost_frames:,} frame(s) lost)" if self.lost_frames else ""
        return f"from {self.start:.1f} to {self.stop:.1f} s{lost}"


class Video:
    def __init__(self, path: str) -> None:
        self.path, self._av = path, import_extra("av", "video")
        self.damage: list[Damage] = []  # What the latest pass over the frames has met.
        self._timed = True
        with logged_errors() as errors, self._opened() as stream:
            self._damaged_early = stream.container.format.name in (name for _, name, _ in errors)
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)  # It may vary.
            self.duration = (stream.container.duration or 0) / self._av.time_base  # 0 if unknown.

    @property
    def notes(self) -> list[str]:
        damage = [f"{self.path} is damaged {listed(self.damage)}."] if self.damage else []
        assumed = f"{self.path} has no times, so {self.rate:g} frames a second are assumed."
        return damage if self._timed else [*damage, assumed]

    def frames(self) -> Iterator[Frame]:
        # For `wary` more frames, a jump in time is a loss. Otherwise the camera's rate varies.
        self.damage, wary = ([Damage(0)], PROBED) if self._damaged_early else ([], 0)
        number, time, origin, size = -1, -1 / self.rate, None, None
        with self._opened() as stream:
            for decoded in decoded_frames(stream):
                if decoded is None:
                    if not wary:
                        self.damage.append(Damage(max(time, 0)))
                    self.damage[-1].stop, wary = None, max(wary, HELD_BACK)
                    continue
                due = time + 1 / self.rate
                if decoded.time is None:
                    time, self._timed = due, False
                else:
                    origin = _start(stream, decoded) if origin is None else origin
                    if wary and decoded.time - origin <= time:
                        continue  # Damage has put it out of order, and it counts as lost.
                    time = decoded.time - origin
                lost = max(round((time - due) * self.rate), 0) if wary else 0
                if wary and (lost or self.damage[-1].stop is None):
                    self.damage[-1].stop = time
                    self.damage[-1].lost_frames += lost
                number, wary = number + lost + 1, max(wary - 1, 0)
                aspect = stream.sample_aspect_ratio or 1
                size = size or (round(decoded.width * aspect), decoded.height)
                yield Frame(number, time, size, decoded)
        if size is None:
            raise self._unreadable("it has no whole frame")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # Files only: a playlist could otherwise name an address on the network.
            container = self._av.open(
                f"file:{self.path}",
                container_options={"protocol_whitelist": "file"},
            )
        except self._av.FFmpegError as error:
            raise self._unreadable(error.strerror) from error
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise self._unreadable("it has no pictures in a known format")
            yield stream

    def _unreadable(self, cause: str) -> UserError:
        return UserError(
            f"{self.path} cannot be decoded as video ({cause}). "
            "Copy it again, or convert it to MP4."
        )


def _start(stream: Any, first: Any) -> float:
    return first.time if stream.start_time is None else float(stream.start_time * stream.time_base)
