"""Scores `gallery add` on a video beside ByteTrack, on the same detections, and times it.

    pip install trackeval trackers
    python benchmarks/tracking.py VIDEO TRUTH --model MODEL --detector DETECTOR
    python benchmarks/tracking.py VIDEO --model MODEL --detector DETECTOR

TRUTH is MOTChallenge text, or the XML of PETS2009 by Milan et al. TrackEval gives IDF1, and
ByteTrack's settings are chosen on the first half. Without TRUTH, it times whole processes on the
video, and on the video ten times over.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
from scipy.optimize import linear_sum_assignment
from timing import REID_JAX, print_header, print_row, whole_process

from reid_jax import StoredGallery
from reid_jax.footage import boxes, detectors
from reid_jax.footage.video import Video

PETS_WIDTH = 768  # That its boxes were drawn at.
BYTETRACK = {
    "track_activation_threshold": (0.5, 0.7, 0.8),
    "high_conf_det_threshold": (0.3, 0.6),
    "lost_track_buffer": (30, 90, 150),
    "minimum_iou_threshold": (0.1, 0.3),
}


def table(text):
    """Return rows of frame, identity and box."""
    return np.array([line.split(",")[:6] for line in text.splitlines()], float).reshape(-1, 6)


def read_truth(path, width):
    if path.suffix != ".xml":
        return table(path.read_text())
    rows = []
    for frame in ElementTree.parse(path).iter("frame"):
        for person in frame.iter("object"):
            x, y, w, h = (float(person[0].get(name)) for name in ("xc", "yc", "w", "h"))
            box = np.array([x - w / 2, y - h / 2, w, h]) * width / PETS_WIDTH
            rows.append([int(frame.get("number")) + 1, int(person.get("id")), *box])
    return np.array(rows)


def people_of_tracks(truth, found):
    """Return each identity's count of matched boxes with each true one, at an IoU of 0.5."""
    counts = np.zeros([int(rows[:, 1].max(initial=0)) + 1 for rows in (found, truth)])
    for frame in np.unique(truth[:, 0]):
        ours, theirs = (rows[rows[:, 0] == frame] for rows in (found, truth))
        iou = boxes.iou(ours[:, 2:], theirs[:, 2:])
        for one, other in zip(*linear_sum_assignment(-iou * (iou >= 0.5))):
            counts[int(ours[one, 1]), int(theirs[other, 1])] += iou[one, other] >= 0.5
    return counts


def scores(truth, found, frames):
    """Return IDF1, the share of matched boxes in their track's main person, and the tracks."""
    from trackeval.metrics import Identity

    truth, found = (rows[np.isin(rows[:, 0], frames)] for rows in (truth, found))
    data = {"num_timesteps": len(frames)}
    for side, rows in (("gt", truth), ("tracker", found)):
        names, ids = np.unique(rows[:, 1], return_inverse=True)
        data |= {f"num_{side}_ids": len(names), f"num_{side}_dets": len(rows)}
        data[f"{side}_ids"] = [ids[rows[:, 0] == frame] for frame in frames]
    data["similarity_scores"] = [
        boxes.iou(*(rows[rows[:, 0] == frame, 2:] for rows in (truth, found))) for frame in frames
    ]
    idf1 = Identity({"PRINT_CONFIG": False}).eval_sequence(data)["IDF1"]
    counts = people_of_tracks(truth, found)
    return 100 * idf1, 100 * counts.max(1).sum() / counts.sum(), data["num_tracker_ids"]


def bytetrack(detections, rate, **settings):
    import supervision
    import trackers

    tracker, rows = trackers.ByteTrackTracker(frame_rate=rate, **settings), []
    for frame, found in enumerate(detections, 1):
        corners = np.hstack([found[:, :2], found[:, :2] + found[:, 2:4]])
        tracked = tracker.update(supervision.Detections(corners, confidence=found[:, 4]))
        for id, (left, top, right, bottom) in zip(tracked.tracker_id, tracked.xyxy):
            rows += [[frame, id, left, top, right - left, bottom - top]] * bool(id >= 0)
    return np.array(rows)


def filled(rows):
    """Fill each track's gaps with a straight line, as ByteTrack's authors do for MOT17."""
    tracks = [rows[rows[:, 1] == id] for id in np.unique(rows[:, 1])]
    return np.vstack(
        [
            np.transpose([np.interp(np.arange(t[0, 0], t[-1, 0] + 1), t[:, 0], c) for c in t.T])
            for t in tracks
        ]
    )


def accuracy(args, folder):
    video, detector = Video(args.video), detectors.load(args.detector)
    detections = [detector.in_frame(frame) for frame in video.frames()]
    truth = read_truth(args.truth, next(video.frames()).shown_size[0])
    frames = np.arange(1, len(detections) + 1)
    first, second = np.array_split(frames, 2)
    grid = [dict(zip(BYTETRACK, each)) for each in itertools.product(*BYTETRACK.values())]
    tried = [(bytetrack(detections[: len(first)], video.rate, **each), each) for each in grid]
    options = [(after, rows, each) for rows, each in tried for after in (np.asarray, filled)]
    after, _, best = max(options, key=lambda o: scores(truth, o[0](o[1]), first)[0])
    print(f"ByteTrack's best on the first half: {best}, gaps filled: {after is filled}")
    site = StoredGallery(folder / "site")
    site.add(args.video, model=args.model, detector=args.detector)
    trackers = {
        "reid-jax": table(site.mot()),
        "ByteTrack, tuned": after(bytetrack(detections, video.rate, **best)),
        "ByteTrack, as it comes": bytetrack(detections, video.rate),
    }
    print_header("IDF1 / in the main person / tracks", "first half", "second half", "whole")
    for name, found in trackers.items():
        figures = (scores(truth, found, part) for part in (first, second, frames))
        print_row(name, *("{:.1f} / {:.1f} / {}".format(*each) for each in figures))


def repeated(path, out, times):
    with av.open(out, "w") as target:
        with av.open(path) as source:
            stream = target.add_stream_from_template(source.streams.video[0])
        for turn in range(times):
            with av.open(path) as source:
                shift = turn * source.streams.video[0].duration
                for packet in source.demux(source.streams.video[0]):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        target.mux(packet)
    return out


def speed(args, folder):
    print_header("video, s", "adding, s", "times as fast as it plays", "peak MB")
    for times in args.lengths:
        path = repeated(args.video, str(folder / f"{times}.mp4"), times)
        flags = ["--model", args.model, "--detector", args.detector]
        took, peak = whole_process(*REID_JAX, "gallery", "add", folder / str(times), path, *flags)
        print_row(Video(path).duration, took, Video(path).duration / took, peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("truth", nargs="?", type=Path)
    parser.add_argument("--model", default="osnet_ain_x1_0_msmt17")
    parser.add_argument("--detector", default="yolox_nano")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 10], help="to time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (accuracy if args.truth else speed)(args, Path(folder))
