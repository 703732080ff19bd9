import csv
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from conftest import cli

from reid_jax.data.layouts import table
from reid_jax.footage.video import Video

SCENE = np.random.default_rng(0).integers(150, 170, (120, 240, 3), np.uint8)


def record(path, times, draw, codec="mjpeg", rate=25):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate)
        stream.cctx.height, stream.cctx.width = draw(0).shape[:2]
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for time in times:
            frame = av.VideoFrame.from_ndarray(draw(time))
            frame.pts, frame.time_base = round(time * rate), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def clock(time):
    """A scene whose top shows the time, as a shade of grey."""
    return np.vstack([np.full((40, 240, 3), round(20 + 25 * time), np.uint8), SCENE[40:]])


def shown_time(frame):
    return (frame.pixels()[:32].mean() - 20) / 25


def walker(start, speed=40):
    def draw(time):
        pixels, left = SCENE.copy(), round(speed * (time - start))
        if 0 < left < 220:
            pixels[30:55, left : left + 15], pixels[55:80, left : left + 15] = (200, 30, 30), 40
        return pixels

    return draw


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "mjpeg"), ("a.mp4", "libx264"), ("a.avi", "mpeg4")]
)
def test_each_frame_has_its_own_time(tmp_path, name, codec):
    times = [*np.arange(0, 4, 0.4), *np.arange(4, 5, 0.04)]
    video = Video(record(tmp_path / name, times, clock, codec))
    frames = list(video.frames())
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-3)
    assert list(map(shown_time, frames)) == pytest.approx(times, abs=0.2)
    assert [frame.number for frame in frames] == list(range(len(times))) and not video.notes


def test_frames_that_an_avi_stores_out_of_order_are_timed_in_order(tmp_path):
    times = np.arange(30) / 25
    video = Video(record(tmp_path / "a.avi", times, walker(0), "libx264"))
    assert [frame.time for frame in video.frames()] == pytest.approx(times)


@pytest.mark.parametrize("name", ["a.mkv", "a.mov", "a.avi"])
def test_what_follows_damage_is_read_with_its_own_times_and_numbers(tmp_path, name):
    record(tmp_path / name, np.arange(200) / 25, clock)
    data = bytearray((tmp_path / name).read_bytes())
    start, stop = len(data) * 4 // 10, len(data) * 5 // 10
    data[start:stop] = bytes(stop - start)
    (tmp_path / name).write_bytes(data)
    video = Video(str(tmp_path / name))
    *frames, last = video.frames()
    assert 140 < len(frames) < 190 and (last.number, last.time) == (199, pytest.approx(7.96))
    assert shown_time(last) == pytest.approx(7.96, abs=0.1)
    (damage,) = video.damage
    assert 2.8 < damage.start < 3.4 < 3.7 < damage.stop
    assert damage.lost_frames == 199 - len(frames) and f"{name} is damaged from" in video.notes[0]


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_cut_off_video_says_where_it_ends(tmp_path, name):
    record(tmp_path / name, np.arange(200) / 25, clock)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    video = Video(str(tmp_path / name))
    assert 90 < len(list(video.frames())) < 110 and video.notes[0].endswith(" s to its end.")


def test_a_phones_video_is_turned_upright(tmp_path):
    record(tmp_path / "a.mp4", [0, 1], clock, "mpeg4")
    data = (tmp_path / "a.mp4").read_bytes()
    level, clockwise = (
        struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16)
        for a, b, c, d in ((1, 0, 0, 1), (0, 1, -1, 0))
    )
    track = data.index(b"tkhd")
    (tmp_path / "a.mp4").write_bytes(data[:track] + data[track:].replace(level, clockwise, 1))
    frame = next(Video(str(tmp_path / "a.mp4")).frames())
    assert frame.pixels().shape == (240, 120, 3) and frame.pixels(60).shape == (60, 30, 3)
    assert frame.pixels()[:, -32:].mean() < 30  # The dark top is now on the right.


@pytest.mark.parametrize(
    ("times", "start", "rate"),
    [
        ([*np.arange(0, 20, 0.4), *np.arange(20, 28, 0.04)], 21, 25),  # Idle, and then motion.
        (np.arange(0, 9, 0.5), 1, 2),
        (np.arange(0, 14, 1), 4, 1),
    ],
)
def test_a_walker_is_one_track_at_any_frame_rate(tmp_path, times, start, rate):
    video = record(tmp_path / "door.mkv", times, walker(start), rate=rate)
    cli("extract", video, "--out", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/records.csv").read_text().splitlines()))
    assert {row["track"] for row in rows} == {"door_001"}
    in_view = [time for time in times if 0 < round(40 * (time - start)) < 220]
    assert len(rows) >= 0.9 * len(in_view)
    assert {float(row["time"]) for row in rows} <= set(np.round(in_view, 3))


def test_an_interrupted_extraction_can_be_run_again(tmp_path, monkeypatch):
    flags = [record(tmp_path / "door.mkv", np.arange(18) / 2, walker(1)), "--out", tmp_path / "out"]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(table, "write", interrupt)
        cli("extract", *flags)
    assert not (tmp_path / "out").exists()
    cli("extract", *flags)
    assert (tmp_path / "out/records.csv").exists()
