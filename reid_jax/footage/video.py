"""The one video decoder. It gives each frame its own time, and reads on past damage."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from reid_jax.data.images import MAX_PIXELS
from reid_jax.errors import UserError, import_extra, listed
from reid_jax.footage.salvage import decoded_frames, logged_errors

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".dav", ".h264", ".264", ".h265", ".hevc"),
    *(".mxf", ".vob", ".y4m", ".mjpeg", ".mjpg"),
)
HELD_BACK = 6  # Frames that a decoder may reorder. A loss can show this long after its cause.
RESET = 1.0  # A clock that goes back by more seconds has been reset, as where files were joined.
JOINABLE = ("mpegts", "mpeg")  # The formats in which that can be.
SEEK_MARGIN = 5.0  # Seconds. A seek may land after its aim.
PROBED = 250  # Frames that FFmpeg may read ahead on opening a file, and meet damage in.


class BadVideo(UserError):
    """One video cannot be used. Others can."""


def is_video(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@dataclass(frozen=True)
class Frame:
    number: int  # From 0. Frames that were lost to damage keep their numbers.
    time: float  # Seconds since the video began.
    size: tuple[int, int]  # Width and height in square pixels, before any turn.
    decoded: Any

    @property
    def shown_size(self) -> tuple[int, int]:
        return (self.size[1], self.size[0]) if round(self.decoded.rotation / 90) % 2 else self.size

    @cached_property
    def image(self) -> np.ndarray:
        """Its `pixels` at full size, converted once."""
        return self.pixels()

    def pixels(self, max_height: float = np.inf) -> np.ndarray:
        """Return what a player shows, as uint8 RGB [height, width, 3], shrunk if it is too tall."""
        turns, scale = round(self.decoded.rotation / 90), min(1, max_height / self.shown_size[1])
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
        self.resets: list[float] = []
        self.frames_read, self._timed = 0, True
        with logged_errors() as errors, self._opened() as stream:
            self._damaged_early = stream.container.format.name in (name for _, name, _ in errors)
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)  # It may vary.
            self.duration = (stream.container.duration or 0) / self._av.time_base  # 0 if unknown.
            self.made: str = stream.container.metadata.get("creation_time", "")

    @property
    def notes(self) -> list[str]:
        damage = [f"{self.path} is damaged {listed(self.damage)}."] if self.damage else []
        if resets := listed(f"{time:.1f} s" for time in self.resets):
            damage.append(
                f"The clock of {self.path} begins again at {resets}. Its times count straight on, "
                "so are early by any pause there."
            )
        assumed = f"{self.path} has no times, so {self.rate:g} frames a second are assumed."
        return damage if self._timed else [*damage, assumed]

    def frame_at(self, seconds: float) -> Frame:
        """Return the frame that a player shows at a time. Its number goes by the usual rate."""
        if seconds > SEEK_MARGIN and self._can_seek:
            with contextlib.suppress(self._av.FFmpegError, BadVideo):  # Some formats cannot seek.
                shown = _shown_at(self.frames(seconds - SEEK_MARGIN), seconds)
                if shown and self._timed:
                    return replace(shown, number=round(shown.time * self.rate))
        if shown := _shown_at(self.frames(), seconds):
            return shown
        length = f" It is {self.duration:.1f} s long." * bool(self.duration)
        raise UserError(
            f"{self.path} has no frame at {seconds:g} s.{length} Give the time into it."
        )

    def frames(self, seek: float = 0) -> Iterator[Frame]:
        """With `seek`, start at a key frame near that time, and number the frames from there."""
        # For `wary` more frames, a jump in time is a loss. Otherwise the camera's rate varies.
        self.damage, wary = ([Damage(0)], PROBED) if self._damaged_early else ([], 0)
        self.resets = []
        number, time, origin, size = -1, -1 / self.rate, None, None
        with self._opened() as stream:
            if seek and stream.start_time is not None:
                stream.container.seek(
                    stream.start_time + int(seek / stream.time_base), stream=stream
                )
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
                    if decoded.time - origin < time - RESET:
                        origin = decoded.time - due
                        self.resets.append(due)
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
                self.frames_read = number + 1
                yield Frame(number, time, size, decoded)
        if size is None:
            raise self._unreadable("it has no whole frame")

    @cached_property
    def _can_seek(self) -> bool:
        """It cannot where it has no times, or where they may repeat."""
        with self._opened() as stream, contextlib.suppress(self._av.FFmpegError):
            if stream.start_time is None:
                return False
            packets = (
                stream.container.demux(stream) if stream.container.format.name in JOINABLE else ()
            )
            stamps = [packet.dts for packet in packets if packet.dts is not None]
            return not (np.diff(stamps) * float(stream.time_base) < -RESET).any()
        return False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if not os.path.isfile(self.path):
            raise BadVideo(f"{self.path} does not exist. Correct its path.")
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
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise self._unreadable(f"its frames have more than {MAX_PIXELS:,} pixels")
            yield stream

    def _unreadable(self, cause: str) -> BadVideo:
        return BadVideo(
            f"{self.path} cannot be decoded as video ({cause}). "
            "Copy it again, or convert it to MP4."
        )


def _shown_at(frames: Iterator[Frame], seconds: float) -> Frame | None:
    shown = None
    for frame in frames:
        if frame.time > seconds + 1e-3:
            return shown or (frame if 0 <= seconds < 1 else None)  # The first may come late.
        shown = frame
    return shown if shown and seconds <= shown.time + 1 else None


def _start(stream: Any, first: Any) -> float:
    return first.time if stream.start_time is None else float(stream.start_time * stream.time_base)
