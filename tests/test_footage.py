"""From videos of generated people to their sightings, through the verbs and the API."""

import base64
import csv
import dataclasses
import hashlib
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import stand_in
from conftest import ROOT, cli, refusal
from PIL import Image
from test_tracker import yolox_that_finds_blue
from test_video import record

from reid_jax import Scene, Search, StoredGallery, UserError, times
from reid_jax.data import pedestrians
from reid_jax.footage import following
from reid_jax.footage.tracker import Tracker
from reid_jax.footage.video import Video
from reid_jax.models import published

CAMERAS, PEOPLE, RATE = ("gate", "hall", "yard"), 7, 10
NINE = times.typed("2024-01-31T09:00", "")
DETECTOR = ["--detector", "stand_in:find"]
PLAIN = pedestrians.random_look(np.random.default_rng(0), similar_clothes=True)
LOOKS = [
    dataclasses.replace(
        PLAIN,
        top=pedestrians.CLOTHES[top],
        trousers=pedestrians.TROUSERS[top % 2],
        logo=None,
        bag=None,
        backpack=None,
    )
    for top in (0, 1, 3, 4, 5, 7, 2)
]


def left_edge(camera, person, time):
    """People come 2.5 s apart, in another order in each camera, and cross in 4 s."""
    turn = (person * (1 + CAMERAS.index(camera))) % PEOPLE
    return round(60 * (time - 2.5 * turn) - 32)


def person_at(camera, frame, box):
    lefts = [left_edge(camera, person, (frame - 1) / RATE) for person in range(PEOPLE)]
    return int(np.abs(np.add(lefts, 16) - box[0] - box[2] / 2).argmin())


def scene(camera, time):
    picture = Image.new("RGB", (208, 96), stand_in.GROUND)
    for person, look in enumerate(LOOKS):
        if -32 < (left := left_edge(camera, person, time)) < 208:
            figure = pedestrians.draw_walker(look, "front", np.sin(6 * time))
            figure = figure.resize((32, 64 + 2 * CAMERAS.index(camera)))
            picture.paste(figure, (left, 16), figure)
    return np.asarray(picture)


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    for camera in CAMERAS:
        frames = np.arange(19 * RATE) / RATE
        record(folder / f"{camera}.mp4", frames, lambda t, c=camera: scene(c, t), "h264", RATE)
    (listing,) = re.findall(r"```csv\n(.*?)```", (ROOT / "docs/footage.md").read_text(), re.DOTALL)
    (folder / "videos.csv").write_text(listing)
    return folder


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    cli("export", run, "--format", "onnx", "--out", folder)
    return next(folder.glob("*.onnx"))


@pytest.fixture(scope="module")
def added(footage, model):
    site = StoredGallery(footage / "added")
    site.add(footage / "videos.csv", model=model, detector=stand_in.find)
    return site


@pytest.fixture
def site(added, tmp_path):
    return StoredGallery(shutil.copytree(added.folder, tmp_path / "site"))


def printed(capsys, *args):
    capsys.readouterr()
    cli(*args)
    return capsys.readouterr().out


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def numbers(text):
    return np.array([line.split(",") for line in text.splitlines()], float)


def test_the_page_goes_from_three_videos_to_a_timeline(
    footage, model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(footage, tmp_path / "here", ignore=lambda *_: ["added"]))
    page = re.search(r"```sh\n(.*?)```", (ROOT / "docs/footage.md").read_text(), re.DOTALL)[1]
    add, search, people = (shlex.split(line, comments=True)[1:] for line in page.splitlines())
    assert printed(capsys, *add, "--model", model, *DETECTOR).count(f"of {PEOPLE} tracks") == 3
    assert "Nearest sightings" in printed(capsys, *search)
    hits = json.loads(printed(capsys, *search, "--format", "json"))["hits"]
    assert hits[0]["track"] == people[-1] and len({hit["track"] for hit in hits}) == len(hits)
    assert [person_at(h["camera"], h["frame"], h["box"]) for h in hits[:3]] == [1, 1, 1]
    timeline = rows_of(printed(capsys, *people))
    assert [row["camera"] for row in timeline] == list(CAMERAS)
    for place, row in enumerate(timeline):
        assert person_at(row["camera"], int(row["frame"]), numbers(row["box"])[0]) == 1
        enters = NINE + 60 * place + 2.5 * (1 + place)
        span = [times.typed(row[name], "") - enters for name in ("time", "until")]
        assert span == pytest.approx([0.2, 3.8], abs=0.25)


def test_every_box_and_crop_is_where_its_person_was(added, footage):
    boxes = numbers(added.mot(source=footage / "hall.mp4"))
    assert (np.diff(boxes[:, 0]) >= 0).all() and len(set(boxes[:, 1])) == PEOPLE
    for track in set(boxes[:, 1]):
        frame, _, left, _, width = (own := boxes[boxes[:, 1] == track]).T[:5]
        person = person_at("hall", frame[15], own[15, 2:6])
        true = np.array([left_edge("hall", person, (each - 1) / RATE) + 16 for each in frame])
        assert (np.diff(frame) == 1).all() and np.abs(left + width / 2 - true)[6:-6].max() < 2
    frames = {frame.number + 1: frame for frame in Video(str(footage / "hall.mp4")).frames()}
    crops = added.list(camera="hall")
    assert 2 * PEOPLE <= len(crops) <= 5 * PEOPLE
    for crop in crops:
        left, top, width, height = map(int, crop.box.split(","))
        stored = np.asarray(Image.open(io.BytesIO(added.catalogue.picture(crop.checksum))), int)
        shown = frames[crop.frame].pixels()[top : top + height, left : left + width]
        assert np.abs(stored - shown).mean() < 8
        assert crop.time == pytest.approx(NINE + 60 + (crop.frame - 1) / RATE, abs=1e-3)
    assert "one video" in refusal("gallery", "list", added.folder, "--format", "mot")


def test_a_stopped_add_carries_on_to_the_same_gallery(footage, model, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "STRETCH", 5)
    whole, resumed, calls = StoredGallery(tmp_path / "a"), StoredGallery(tmp_path / "b"), []

    def counted(image):
        calls.append(1)
        if len(calls) == 175:
            raise KeyboardInterrupt
        return stand_in.find(image)

    whole.add(footage / "gate.mp4", model=model, detector=stand_in.find)
    with pytest.raises(KeyboardInterrupt):
        resumed.add(footage / "gate.mp4", model=model, detector=counted)
    assert 0 < len(resumed.list()) < len(whole.list())
    resumed.add(footage / "gate.mp4", detector=counted)
    assert resumed.list() == whole.list() and resumed.mot() == whole.mot()
    assert len(calls) < 175 + 45
    (again,) = resumed.add(shutil.copy(footage / "gate.mp4", tmp_path), detector=pytest.fail)
    assert (again.gallery, again.already_there) == (0, len(whole.list()))


def test_a_folder_is_a_camera_and_a_bad_clip_costs_only_itself(footage, model, tmp_path, capsys):
    for name, source in {"door/0900.mp4": "gate", "lift/day/0900.MP4": "hall"}.items():
        (tmp_path / "cams" / name).parent.mkdir(parents=True)
        shutil.copy(footage / f"{source}.mp4", tmp_path / "cams" / name)
    (tmp_path / "cams/door/0800.mp4").write_bytes((footage / "yard.mp4").read_bytes()[:3000])
    add = ["gallery", "add", tmp_path / "site", "--model", model, *DETECTOR]
    assert re.search(r"0800.mp4\. The rest are stored", refusal(*add, tmp_path / "cams"))
    assert "cannot be decoded" in (output := capsys.readouterr()).err
    assert output.out.count("has no start") == 2
    site = StoredGallery(tmp_path / "site")
    assert site.open().cameras == ["door", "lift"]
    twins = [tmp_path / "cams/door/0900.mp4", tmp_path / "cams/lift/day/0900.MP4"]
    assert "one name" in refusal(*add, *twins)
    assert site.add(twins[0], start=5, detector=stand_in.find)[0].camera == "door"
    assert "as camera door" in site.add(twins[0], camera="x", detector=stand_in.find)[0].fault
    shutil.copy(footage / "yard.mp4", twins[0])
    assert "has changed" in site.add(twins[0], start=5, detector=stand_in.find)[0].fault
    assert "cannot all begin" in refusal(*add, tmp_path / "cams", "--start", 0)
    assert site.remove(source=tmp_path / "cams") and not site.list()


def test_videos_with_no_common_clock_give_no_travel_times(footage, model, tmp_path):
    site = StoredGallery(tmp_path / "site")
    videos = [footage / "gate.mp4", footage / "hall.mp4"]
    site.add(*videos, model=model, detector=stand_in.find)
    gallery, ids = site.open(), [crop.id for crop in site.list()]
    assert "adaptive_time" not in gallery.methods and gallery.views([0]).time is None
    hits = Search(gallery, gallery.views([0]), after=13, before=14).rank("gate")
    assert sorted(round(hit.first / 2.5) for hit in hits) == [4, 5]
    site.add(*videos, start="2024-01-31T10:00+01:00", detector=pytest.fail)
    assert "adaptive_time" in site.open().methods and [crop.id for crop in site.list()] == ids
    assert site.open().tracks.first.min() == pytest.approx(NINE + 0.2, abs=0.25)


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("path,camera,start_time\ngate.mp4,gate,0", "Rename 'start_time' to 'start'"),
        ("video,camera\ngate.mp4,gate", "Rename 'video' to 'path'"),
        ("path,camera,start\ngate.mp4,gate,31/01/2024 09:00", "line 2: the time"),
        ("path,camera,start\ngate.mp4,gate,45322.375", "date serials"),
        ("path,camera,start\ngate.mp4,gate,0\nhall.mp4,hall,2024-01-31 09:00", "line 3"),
        ("path,camera,thumbnail\na.mp4,gate,a.jpg\na.mp4,hall,a.jpg", "on lines 2 and 3"),
        ("path,camera\ngate.mp4,", "line 2: no camera"),
    ],
)
def test_a_bad_csv_of_videos_is_named(tmp_path, listing, cause):
    (tmp_path / "videos.csv").write_text(listing)
    assert cause in refusal("gallery", "add", tmp_path / "site", tmp_path / "videos.csv")
    assert not (tmp_path / "site").exists()


def test_motchallenge_boxes_stand_in_for_a_detector(added, footage, model, tmp_path):
    given = numbers(added.mot(camera="gate"))
    lines = (f"{f:.0f}, -1, {x}, {y}, {w}, {h}\r\n" for f, _, x, y, w, h, *_ in given[::-1])
    (tmp_path / "det.txt").write_text("".join(lines), "utf-8-sig", newline="")
    listing = f'Path;Camera;Boxes\r\n"{footage}/gate.mp4";Tür;det.txt\r\n'
    (tmp_path / "videos.csv").write_text(listing, "utf-8-sig", newline="")
    site = StoredGallery(tmp_path / "site")
    site.add(tmp_path / "videos.csv", model=model)
    np.testing.assert_allclose(numbers(site.mot(camera="Tür"))[:, :6], given[:, :6], atol=2.5)
    for line, cause in {
        "0,-1,5,5,20,40": "has frame 0",
        "2\t1\t4,5\t5,5\t20\t40": "is not",
    }.items():
        (tmp_path / "det.txt").write_text(f"1 -1 5 5 20 40 1\n{line}\n")
        (result,) = site.add(footage / "hall.mp4", detector=tmp_path / "det.txt")
        assert f"det.txt line 2 {cause}" in result.fault


def test_erasing_takes_the_boxes_too_and_a_routine_add_brings_nobody_back(site, footage):
    before, moment = site.list(), NINE + 60 + 6
    picture = site.catalogue.picture(before[0].checksum)
    site.remove(before=moment)
    assert min(crop.first for crop in site.list()) >= moment
    assert numbers(site.mot(camera="hall"))[:, 0].min() == 6 * RATE + 1
    assert picture[-200:] not in site.catalogue.path.read_bytes() and not site.mot(camera="gate")
    track = site.list(camera="yard")[0].track
    site.remove(track=track)
    assert int(track) not in numbers(site.mot(camera="yard"))[:, 1]
    left = site.list()
    for added in site.add(footage / "videos.csv", detector=pytest.fail):
        assert "stays erased" in added.notes[0] and site.list() == left
    site.remove(source=footage / "videos.csv")
    site.add(footage / "videos.csv", detector=stand_in.find)
    assert [crop.id for crop in site.list()] == [crop.id for crop in before]


@pytest.mark.parametrize("condition", ["before", "camera", "source"])
def test_erasing_takes_the_pictures_that_a_stopped_add_held(
    footage, model, tmp_path, monkeypatch, condition
):
    monkeypatch.setattr(following, "STRETCH", 5)
    site, answers = StoredGallery(tmp_path / "site"), [stand_in.find] * 70
    with pytest.raises(IndexError, match=r"frame 71 of .*gate\.mp4"):
        site.add(footage / "videos.csv", model=model, detector=lambda image: answers.pop()(image))
    assert not site.list()
    held = Tracker(site.videos.find()[0].tracker).tracklets[0].looks[0].picture
    assert base64.b64encode(held)[-200:] in site.catalogue.path.read_bytes()
    value = {"before": NINE + 4, "camera": "gate", "source": footage / "videos.csv"}[condition]
    assert site.remove(**{condition: value}) == 0
    assert base64.b64encode(held)[-200:] not in site.catalogue.path.read_bytes()


def test_a_video_that_gave_nobody_is_tried_again_and_a_shared_track_name_is_refused(
    footage, model, people, tmp_path
):
    site, video = StoredGallery(tmp_path / "site"), footage / "gate.mp4"
    assert "Nobody" in site.add(video, model=model, detector=lambda image: [])[0].notes[-1]
    assert site.add(video, detector=stand_in.find)[0].tracks == PEOPLE
    assert "another detector" in site.add(video, detector=pytest.fail)[0].notes[0]
    (tmp_path / "crops.csv").write_text(f"path,camera,track\n{next(people.glob('gate/*'))},gate,1")
    site.add(tmp_path / "crops.csv")
    assert "Say which with --source" in refusal("gallery", "remove", site.folder, "--track", 1)
    assert site.remove(track=1, source=tmp_path / "crops.csv") == 1


@pytest.mark.parametrize("cut_off", [0, 300])
def test_time_counts_on_where_two_recordings_were_joined(tmp_path, cut_off):
    frames = np.arange(80) / RATE
    one, two = (
        Path(
            record(tmp_path / "a.ts", frames, lambda t, c=c: scene(c, t), "h264", RATE)
        ).read_bytes()
        for c in CAMERAS[:2]
    )
    (tmp_path / "a.ts").write_bytes(one[: len(one) - cut_off] + two)
    read = list((video := Video(str(tmp_path / "a.ts"))).frames())
    assert len(read) > 155 and (np.diff([frame.time for frame in read]) > 0).all()
    assert "begins again" in video.notes[-1]
    for frame in (read[65], read[-10]):
        assert np.array_equal(Scene(video.path, frame.time).image, frame.pixels())


def test_a_query_comes_from_a_scene(added, footage, tmp_path, capsys):
    def best(*args):
        text = printed(capsys, "search", *args, "--gallery", added.folder, "--format", "json")
        hit = json.loads(text)["hits"][0]
        return person_at(hit["camera"], hit["frame"], hit["box"])

    one, two = (tmp_path / f"{name}.png" for name in ("one", "two"))
    for path, time in ((one, 9.5), (two, 8.4)):
        Image.fromarray(scene("gate", time)).save(path)
    assert best(one, *DETECTOR) == 3
    search = ["search", "--gallery", added.folder]
    offered = re.findall(r"--box (\S+)", refusal(*search, two, *DETECTOR))
    assert [best(two, "--box", box) for box in offered] == [3, 2]
    gate = footage / "gate.mp4"
    assert len(re.findall("--box", refusal(*search, gate, "--at", 8.4))) == 2
    assert best(gate, "--at", "2024-01-31T09:00:08.4", "--box", offered[1]) == 2
    assert best(gate, "--at", "0:14.5") == 5
    assert "with --at" in refusal(*search, gate)
    assert "no frame at 60 s" in refusal(*search, gate, "--at", 60)
    assert "mostly outside" in refusal(*search, one, "--box", "190,50,60,90")
    assert "Nobody" in refusal(*search, gate, "--at", 0, *DETECTOR)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.ts", "a.h264"])
def test_a_moment_of_a_video_is_the_frame_that_a_player_shows(tmp_path, name):
    def shade(time):
        return np.full((32, 32, 3), round(10 * time) * 2 % 250, np.uint8)

    video = Video(record(tmp_path / name, np.arange(120) / 10, shade, "h264", 10))
    for frame in list(video.frames())[::29]:
        found = Scene(video.path, frame.time + 0.02)
        assert found.frame.number == frame.number and np.array_equal(found.image, frame.pixels())


def test_a_gallery_keeps_its_detector_and_downloads_the_default(
    footage, model, tmp_path, monkeypatch
):
    release = tmp_path / "Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
    release.mkdir(parents=True)
    graph = yolox_that_finds_blue(release / "yolox_nano.onnx").read_bytes()
    monkeypatch.setattr(published, "GITHUB", tmp_path.as_uri())
    monkeypatch.setenv(published.FOLDER_VARIABLE, str(tmp_path / "models"))
    site = StoredGallery(tmp_path / "site")
    with pytest.raises(UserError, match="wrong checksum"):
        site.add(footage / "gate.mp4", model=model)
    known = published.DETECTORS["yolox_nano"]._replace(sha256=hashlib.sha256(graph).hexdigest())
    monkeypatch.setitem(published.DETECTORS, "yolox_nano", known)
    (result,) = site.add(footage / "gate.mp4", model=model)
    assert "Nobody was followed" in result.notes[-1]
    shutil.rmtree(tmp_path / "models")
    shutil.rmtree(release)
    assert site.own.detector().graph == graph
