"""The tracker and YOLOX's decoding, on scripted boxes and a network whose answer is known."""

import json

import numpy as np
import onnx.parser
import pytest
from scipy.stats import multivariate_t

from reid_jax import UserError
from reid_jax.footage import detectors, motion
from reid_jax.footage.tracker import CROPS, LONGEST, Tracker

LOOKS = np.random.default_rng(0).normal(size=(400, 32))


def embed(pictures):
    """A picture names its person and its frame, which seeds the noise."""
    named = map(json.loads, pictures)
    return np.array([LOOKS[p] + np.random.default_rng([p, f]).normal(0, 0.5, 32) for p, f in named])


def followed(scene, seconds, rate=10, height=100, reload=False, held=lambda size: None):
    """`scene` gives each person's left edge, in heights, and score. Return the tracks' people."""
    tracker, tracks, rng = Tracker(), [], np.random.default_rng(1)
    for frame in range(round(seconds * rate)):
        here = scene(frame / rate)
        found = np.array([[x, 1, 0.4, 1, score] for x, score in here.values()]).reshape(-1, 5)
        found[:, :4] = height * (found[:, :4] + rng.normal(0, 0.015, (len(found), 4)))
        names = {box[0]: json.dumps([p, frame]).encode() for p, box in zip(here, found)}
        size = 20 * height, 3 * height
        tracker.see(frame, frame / rate, found, size, lambda box, names=names: names[box[0]])
        if frame % (20 * rate) == 20 * rate - 1:
            tracks += tracker.finished(embed)
            tracker = Tracker(tracker.save()) if reload else tracker
            held(len(tracker.save()))
    return tracks + tracker.finished(embed, at_end=True)


def people(tracks):
    return sorted(sorted({json.loads(look.picture)[0] for look in t.looks}) for t in tracks)


def crossing(time):
    """One hides the other as they pass, while a third walks beside the first."""
    here = {0: (1 + 0.8 * time, 0.8), 1: (9 - 0.8 * time, 0.8), 2: (0.55 + 0.8 * time, 0.8)}
    return {p: at for p, at in here.items() if p != 1 or not 4.6 < time < 5.7}


@pytest.mark.parametrize(("rate", "height"), [(10, 40), (2, 100), (30, 700)])
def test_walkers_who_cross_or_go_side_by_side_keep_their_tracks(rate, height):
    tracks = followed(crossing, 10, rate, height)
    assert people(tracks) == [[0], [1], [2]]
    for track in tracks:
        person, (frame, time, left) = people([track])[0][0], track.rows.T[:3]
        assert frame.tolist() == list(range(10 * rate)) and 2 <= len(track.looks) <= CROPS
        walked = (1, 9, 0.55)[person] + (0.8, -0.8, 0.8)[person] * time
        assert np.abs(left / height - walked).max() < 0.08


def test_two_who_meet_and_turn_back_are_not_swapped_though_motion_says_so():
    def meeting(time):
        apart = 0.8 * abs(time - 5)
        return {0: (5 - apart, 0.8), 1: (5 + apart, 0.8)} if apart > 0.3 else {}

    assert {len(each) for each in people(followed(meeting, 10))} == {1}


def test_a_stranger_who_comes_out_in_step_from_behind_a_pillar_is_another_track():
    def scene(time, after):
        walker = {0 if time < 5 else after: (1 + 0.8 * time, 0.8)} if abs(time - 5) > 0.6 else {}
        return walker | {9: (15, 0.8)}

    assert people(followed(lambda time: scene(time, 0), 10)) == [[0], [9]]
    assert people(followed(lambda time: scene(time, 1), 10)) == [[0], [1], [9]]


def test_a_tracklet_is_cut_where_one_person_takes_anothers_place():
    def scene(time):
        return {int(time > 5): (1 + 0.8 * time, 0.8), 9: (15, 0.8)}

    assert people(followed(scene, 10)) == [[0], [1], [9]]


@pytest.mark.parametrize(("turns_at", "tracks"), [(0, 2), (3, 1)])
def test_nobody_has_boxes_while_they_are_out_of_the_picture(turns_at, tracks):
    def scene(time):
        away = abs(time - 5) - 0.8
        return ({0: (turns_at + 0.3 * away, 0.8)} if away > 0 else {}) | {9: (15, 0.8)}

    assert people(followed(scene, 10)) == [[0]] * tracks + [[9]]


def test_a_post_and_a_flicker_are_nobody_but_someone_who_stands_or_is_faint_is_kept():
    def scene(time):
        flicker = {3: (12, 0.9)} if 2 < time < 2.3 else {}
        return {0: (15, 0.6), 1: (17, 0.85), 2: (1 + 0.8 * time, 0.55)} | flicker

    assert people(followed(scene, 6)) == [[1], [2]]


def procession(time):
    walkers = range(max(int(time // 4) - 3, 0), int(time // 4) + 1)
    return {p + 1: (0.8 * (time - 4 * p), 0.8) for p in walkers} | {0: (18, 0.9)}


def test_a_saved_tracker_carries_on_exactly():
    whole, resumed = (followed(procession, 70, 5, reload=reload) for reload in (False, True))
    assert people(whole) == [[person] for person in range(19)]
    assert [t.rows.tobytes() for t in whole] == [t.rows.tobytes() for t in resumed]
    assert [[k.picture for k in t.looks] for t in whole] == [
        [k.picture for k in t.looks] for t in resumed
    ]


def test_what_is_held_does_not_grow_with_the_video(monkeypatch):
    monkeypatch.setattr("reid_jax.footage.tracker.LONGEST", LONGEST / 10)
    tracks = followed(procession, 400, 2, held=(held := []).append)
    assert max(held[10:]) < 1.1 * max(held[:10]) and len(held) == 20
    standing = np.concatenate([t.rows[:, 0] for t in tracks if people([t]) == [[0]]])
    assert standing.tolist() == list(range(800))


def test_motion_is_the_likelihood_of_a_steady_walk():
    rng = np.random.default_rng(0)
    runs = [
        (time, np.array([200, 50, 40, 100]) + 70 * time[:, None] * [1, 0, 0, 0] + noise)
        for time, noise in zip(
            (np.arange(5, 0, -1) / 10, 2 + np.arange(5) / 10), rng.normal(0, 2, (2, 5, 4))
        )
    ]
    tail, head = (motion.Ends.of([run]) for run in runs)
    assert tail.state[0, 0] == pytest.approx([255, 70], abs=12)
    gap, height = 1.5, (tail.state[0, 2, 0] + head.state[0, 2, 0]) / 2
    step, change, shape = np.array([[1, gap], [0, 1]]), np.zeros((3, 2)), np.zeros((6, 6))
    for axis, pace in enumerate(motion.PACE):
        drift = (motion.TURNING * pace) ** 2 * np.array(
            [[gap**3 / 3, gap**2 / 2], [gap**2 / 2, gap]]
        )
        spread = step @ tail.covariance[0, axis] @ step.T + drift + head.covariance[0, axis]
        shape[2 * axis : 2 * axis + 2, 2 * axis : 2 * axis + 2] = spread
        change[axis] = (head.state[0, axis] - step @ tail.state[0, axis]) / height
    law = multivariate_t(shape=shape, df=motion.TAILS)
    peak = -np.linalg.slogdet(2 * np.pi * shape)[1] / 2
    stranger = -np.log(motion.ROOM * np.sqrt(4 * np.pi) * motion.PACE).sum()
    expected = law.logpdf(change.ravel()) - law.logpdf(np.zeros(6)) + peak - stranger
    assert motion.evidence(tail, head)[0] == pytest.approx(expected)


def yolox_that_finds_blue(path, cells="-1"):
    """Each cell of stride 32 that is blue is a person, 64 by 96, around its middle."""
    levels = "\n".join(
        f"""p{s} = AveragePool <kernel_shape=[{s},{s}], strides=[{s},{s}]> (x)
        c{s} = Conv (p{s}, {"w" if s == 32 else "none"}, b)
        r{s} = Reshape (c{s}, flat)"""
        for s in (8, 16, 32)
    )
    weights = ["0"] * 12 + [str(1 / 255), "0", str(-1 / 255)] + ["0"] * 3
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        yolox (float[1,3,128,128] x) => (float[1,336,6] y) <
            float[6,3,1,1] w = {{{",".join(weights)}}},
            float[6,3,1,1] none = {{{",".join("0" * 18)}}},
            float[6] b = {{0.5, 0.5, {np.log(2)}, {np.log(3)}, 0, 0.9}},
            int64[3] flat = {{1, 6, -1}}, int64[3] all = {{1, 6, {cells}}}
        > {{ {levels}
            joined = Concat <axis=2> (r8, r16, r32)
            sized = Reshape (joined, all)
            y = Transpose <perm=[0,2,1]> (sized) }}""")
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(("cells", "scale"), [("-1", 3), ("336", 4.5)])
def test_yolox_takes_blue_first_and_gives_boxes_in_the_pictures_pixels(tmp_path, cells, scale):
    """A graph that takes any size sees the shorter side at 96, and another the longer at 128."""
    image, cell = np.zeros((288, 576, 3), np.uint8), int(32 * scale)
    image[cell : 2 * cell, 2 * cell : 3 * cell, 2] = image[:cell, :cell, 0] = 255
    detector = detectors.load(yolox_that_finds_blue(tmp_path / "yolox.onnx", cells))
    ((*box, score),) = detector(image)
    assert box == pytest.approx([1.5 * cell, 0, 2 * cell, 288], abs=0.01) and 0.8 < score <= 0.9


def test_what_is_not_a_detector_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(
        yolox_that_finds_blue(tmp_path / "a.onnx").read_bytes()[:99]
    )
    faults = {tmp_path / "cut.onnx": "not a YOLOX", "no.onnx": "not exist", "yolo": "Unknown"}
    for name, cause in faults.items():
        with pytest.raises(UserError, match=cause):
            detectors.load(name)
    with pytest.raises(UserError, match="501 boxes in one picture"):
        detectors.load(lambda image: np.full((501, 4), 5))(np.zeros((9, 9, 3), np.uint8))
    for found in ([[1, 2, 3]], [[0.1, 0.2, 0.3, 0.6, 0.9]], [[1, 1, 5, 7, 90]], None):
        with pytest.raises(UserError, match="in pixels, and a score from 0 to 1"):
            detectors.load(lambda image, found=found: found)(np.zeros((9, 9, 3), np.uint8))
