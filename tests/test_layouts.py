import os
import re
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from conftest import cli, refusal
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reid_jax import UserError
from reid_jax.data.layouts import load_dataset, market
from reid_jax.data.layouts.benchmarks import recognised
from reid_jax.data.records import Record, Records


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 8)).save(root / path, "PNG")


def labels(dataset):
    return [(row.person, row.camera, row.split) for row in dataset.records.rows()]


@pytest.fixture
def market_root(tmp_path):
    root = tmp_path / "Market"
    touch(root / "bounding_box_train", "0002_c1s1_000100_00.jpg", "0002_c1s2_000050_00.jpg")
    touch(root / "query", "0001_c1s1_000001_00.jpg.jpg", "Thumbs.db", "._0001_c1s1_000001_00.jpg")
    gallery = ("-1_c1s1_000200_00.jpg", "0000_c2s1_000003_00.jpg", "0001_c12s1_000002_00.JPG")
    touch(root / "bounding_box_test", *gallery, ".DS_Store")
    return root


def test_market_as_distributed_from_its_root_or_parent(market_root):
    for root in (market_root, market_root.parent):
        dataset = load_dataset(root)
        assert "Market-1501" not in dataset.title and not dataset.benchmark
        assert dataset.notes[0] == "Took 5 image(s), and left out 4."
        assert "3 hidden or system" in dataset.notes[1] and "1 junk" in dataset.notes[2]
        assert labels(dataset) == [
            *[("0002", "1", "train")] * 2,
            ("0001", "1", "query"),
            ("0000", "2", "gallery"),
            ("0001", "12", "gallery"),
        ]
    assert dataset.records.time[:2].tolist() == [100 / 25, (200 + 50) / 25]
    assert "0000" not in dataset.split_anew(0).records.person


def test_a_run_refuses_one_file_in_both_training_and_test(market_root, tmp_path):
    touch(market_root / "query", "0002_c1s1_000100_00.jpg")
    flags = [f"--config.data.root={market_root}", "--workdir", tmp_path / "run"]
    assert "000100_00.jpg in both training and test" in refusal("run", "cmc:demo", *flags)


def test_a_stray_image_or_missing_folder_is_named(market_root):
    touch(market_root / "query", "holiday.jpg")
    assert "holiday.jpg is not named like" in refusal("inspect", market_root)
    (market_root / "query").rename(market_root / "other")
    assert "lacks query" in refusal("inspect", market_root)
    assert "no data set in a known layout" in refusal(
        "prepare", market_root / "other", "--out", "x"
    )


@given(st.integers(-1, 9999), st.integers(1, 99), st.integers(0, 10**6), st.booleans())
def test_names_parse_to_their_parts(person, camera, frame, duke):
    tail = f"_f{frame:07}" if duke else f"s3_{frame:06}_01"
    name = market.NAME.match(f"{'-1' if person < 0 else f'{person:04}'}_c{camera}{tail}.jpg")
    parts = name["person"], name["camera"], name["duke_frame" if duke else "frame"]
    assert tuple(map(int, parts)) == (person, camera, frame)


def test_dukes_cameras_are_put_on_one_clock(tmp_path):
    # Its toolkit starts camera 8 at frame 46,766 of camera 5, so these two frames coincide.
    touch(tmp_path, "query/0005_c5_f0050000.jpg", "bounding_box_test/0005_c8_f0003235.jpg")
    assert load_dataset(tmp_path).records.time.tolist() == [50_000 / 60] * 2


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        (("bounding_box_train", "query", "bounding_box_test"), "{p:04}_c{c}_{i}.png"),  # CUHK03-NP.
        (("image_train", "image_query", "image_test"), "{p:04}_c{c:03}_0003{i:04}_0.jpg"),  # VeRi.
        (("train_all", "query", "gallery"), "{p:04}/{p:04}_c{c}s1_{i:06}_00.jpg"),
        (("train", "query", "test"), "camera {c}/monday/{p:04}_c{c}.jfif"),
        ((None, "query", "bounding_box_test"), "{p:04}_c{c}s1_{i:06}_00.jpg"),
    ],
)
def test_a_folder_for_each_split_is_read(tmp_path, folders, name):
    expected = []
    for split, folder, people in zip(("train", "query", "gallery"), folders, ([1, 2], [3], [3, 4])):
        for p, c in ((p, c) for p in people for c in (1, 12) if folder):
            touch(tmp_path / folder, name.format(p=p, c=c, i=len(expected)))
            expected.append((f"{p:04}", str(c), split))
    dataset = load_dataset(tmp_path)
    assert sorted(labels(dataset)) == sorted(expected) and not dataset.left_out


def test_subfolders_name_people_where_files_do_not(tmp_path):
    touch(tmp_path, "train/a/1.jpg", "query/b/1.jpg", "gallery/b/1.jpg", "gallery/loose.jpg")
    dataset = load_dataset(tmp_path)
    (_, query, gallery) = rows = labels(dataset)
    assert [row[::2] for row in rows] == [("a", "train"), ("b", "query"), ("b", "gallery")]
    assert query[1] != gallery[1] and "no camera" in dataset.notes[1]
    assert "gallery/loose.jpg" in dataset.notes[2]


def test_an_image_in_another_persons_folder_is_named(tmp_path):
    touch(
        tmp_path, "query/0001/0001_c1.jpg", "gallery/0001/0001_c2.jpg", "gallery/0001/0002_c2.jpg"
    )
    assert "two people for gallery/0001/0002_c2.jpg" in refusal("inspect", tmp_path)


def test_cameras_may_be_called_train_and_gallery(tmp_path):
    touch(tmp_path, "train/a.jpg", "gallery/b.jpg")
    assert labels(load_dataset(tmp_path, allow_unlabelled=True))[1] == ("", "train", "gallery")


def test_a_person_in_a_file_name_is_a_number(tmp_path):
    touch(tmp_path, "query/7_c01.jpg", "gallery/0007_c1.jpg", "gallery/-001_c1.jpg")
    assert labels(load_dataset(tmp_path)) == [("0007", "1", "query"), ("0007", "1", "gallery")]


def test_person_zero_is_a_distractor_only_if_nobody_seeks_them(market_root):
    touch(market_root, "bounding_box_train/0000_c1s1_000009_00.jpg")
    assert load_dataset(market_root).identified().tolist() == [True] * 4 + [False, True]
    touch(market_root, "query/0000_c1s1_000008_00.jpg")
    dataset = load_dataset(market_root)
    assert dataset.identified().all() and len(dataset.split_anew(0)) == len(dataset)


def test_people_on_both_sides_are_named(market_root):
    assert "both" not in " ".join(load_dataset(market_root).notes)
    touch(market_root, "query/0002_c2s1_000008_00.jpg")
    assert "1 people are in both training and test: 0002" in load_dataset(market_root).notes[-1]


def test_only_the_whole_of_a_benchmark_takes_its_name():
    sizes = {"train": 12_936, "query": 3_368, "gallery": 15_913}
    rows = (Record("", str(i % 750), "1", s) for s, size in sizes.items() for i in range(size))
    records = Records.of(rows)
    assert (recognised(records), recognised(records[1:])) == ("Market-1501", "")


IMAGES = [f"0001_c1_{i}.{kind}" for i, kind in enumerate(("jpg", "JFIF", "jpe", "avif", "png"))]
OTHERS = ["-1_c1.jpg", "._0001_c1.jpg", "Thumbs.db", "notes.txt", "0001_c1.heic", "README"]
PLACES = ["", "query", "query/0001", "gallery/a/b", "gt_bbox", ".git/x", "__MACOSX/query", "door"]
LAYOUTS = {
    "unlabelled": ["door/0.jpg"],
    "folders": ["query/0002_c1.jpg", "gallery/0002_c2.jpg"],
    "table": ["records.csv", "0.jpg"],
    "a table further down": ["site/records.csv", "site/0.jpg"],
}


@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.sets(st.tuples(st.sampled_from(PLACES), st.sampled_from(IMAGES + OTHERS)), max_size=25),
)
def test_what_is_taken_and_left_out_is_what_was_found(layout, extra):
    keep = [(place, name) for place, name in extra if layout == "folders" or "query" not in place]
    found = {*LAYOUTS[layout], *(os.path.join(*each) for each in keep)}
    with tempfile.TemporaryDirectory() as root:
        for path in found:
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text("path,camera\n0.jpg,door\n")
        dataset = load_dataset(root, allow_unlabelled=True)
        used = (
            os.path.join(dataset.folder.root, p) for p in (*dataset.records.path, *dataset.sources)
        )
        taken = [os.path.relpath(path, root) for path in used]
    left_out = [path for _, paths in dataset.left_out for path in paths]
    assert sorted(taken + left_out) == sorted(found)
    counts = [int(note.split()[2]) for note in dataset.notes if note.startswith("Left out")]
    assert sum(counts) == len(found) - len(taken)
    if layout == "unlabelled":
        visible = [p for p in found if Path(p).name in IMAGES and not p.startswith(".git")]
        assert set(visible) <= set(taken)


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    touch(tmp_path, "site/door/a.jpg", "elsewhere/b.jpg")
    (tmp_path / "site/hall").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "site/door/up").symlink_to(tmp_path / "site")
    dataset = load_dataset(tmp_path / "site", allow_unlabelled=True)
    assert dataset.records.path.tolist() == ["door/a.jpg", "hall/b.jpg"]
    assert "1 folder(s) that cannot be entered: door/up/" in dataset.notes[1]


def test_a_name_that_is_not_utf8_is_named_at_once(tmp_path):
    touch(tmp_path, "a.jpg", os.fsdecode(b"caf\xe9.txt"))
    assert "caf\\xe9.txt" in load_dataset(tmp_path, allow_unlabelled=True).notes[1]
    touch(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert "caf\\xe9.jpg is not UTF-8" in refusal("inspect", tmp_path)


def test_msmt17_keeps_training_and_test_people_apart(tmp_path):
    for name, camera in (("train", 12), ("val", 4), ("query", 1), ("gallery", 15)):
        (tmp_path / f"list_{name}.txt").write_text(
            f"0000/0000_001_{camera:02}_0303noon_0015_0_ex.jpg 0\r\n"
        )
    dataset = load_dataset(tmp_path)
    assert labels(dataset) == [
        ("0", "12", "train"),
        ("0", "4", "train"),
        ("0", "1", "query"),
        ("0", "15", "gallery"),
    ]
    assert dataset.notes == ("Took 4 image(s), and left out nothing.",)
    assert dataset.records.path[2].startswith("test/0000/")
    assert len(set(dataset.split_anew(0).records.person)) == 2


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("VIPeR", ["cam_a/{:03}_45.bmp", "cam_b/{:03}_180.bmp"]),
        ("CUHK01", [f"campus/{{:04}}00{shot}.png" for shot in "1234"]),
    ],
)
def test_two_camera_sets_are_split_by_person_and_camera(tmp_path, layout, names):
    touch(tmp_path, *(name.format(person) for name in names for person in range(10)))
    dataset = load_dataset(tmp_path, test_people=3)
    train, query, gallery = (dataset.split(name).records for name in ("train", "query", "gallery"))
    assert dataset.layout == layout and len(query) == len(gallery) == 3 * len(names) // 2
    assert set(query.person) == set(gallery.person) and len(set(train.person)) == 7
    assert set(query.camera).isdisjoint(gallery.camera)
    assert labels(load_dataset(tmp_path, test_people=3, seed=1)) != labels(dataset)


def test_cuhk03_is_read_from_its_release_and_protocol(tmp_path):
    pixels = np.random.default_rng(0).integers(255, size=(2, 10, 8, 4, 3), dtype=np.uint8)
    with h5py.File(tmp_path / "cuhk-03.mat", "w") as mat:  # MATLAB stores arrays transposed.
        cells = mat.create_dataset("pair", (10, 2), h5py.ref_dtype)
        for person, shot in np.ndindex(2, 10):
            data = np.zeros(2) if shot == 4 else pixels[person, shot].T
            cells[shot, person] = mat.create_dataset(f"{person}-{shot}", data=data).ref
        mat.create_dataset("detected", (1, 1), h5py.ref_dtype)[0, 0] = cells.ref
    assert len(load_dataset(tmp_path)) == 18

    names = np.array(["1_001_1_01.png", "1_002_1_02.png", "1_002_2_06.png"], object)
    protocol = {"filelist": names, "train_idx": [1], "query_idx": [2], "gallery_idx": [3]}
    scipy.io.savemat(tmp_path / "cuhk03_new_protocol_config_detected.mat", protocol)
    dataset = load_dataset(tmp_path)
    assert labels(dataset) == [
        ("1_001", "1", "train"),
        ("1_002", "1", "query"),
        ("1_002", "2", "gallery"),
    ]
    np.testing.assert_array_equal(dataset.pixels(np.array(2), (8, 4)), pixels[1, 5])


def test_each_subfolder_of_unlabelled_crops_is_a_camera(tmp_path):
    touch(tmp_path, "door/a.jpg", "hall/monday/b.png", "__MACOSX/door/a.jpg", "door/notes.txt")
    assert labels(load_dataset(tmp_path, allow_unlabelled=True)) == [
        ("", "door", "gallery"),
        ("", "hall", "gallery"),
    ]
    with pytest.raises(UserError, match="known layout"):
        load_dataset(tmp_path)


def test_inspect_shows_counts_the_histogram_protocols_and_faults(market_root, capsys):
    cli("inspect", market_root)
    text = capsys.readouterr().out
    assert re.search(r"gallery +2 +1 +2", text) and re.search(r"see them\n +1 +0\n +2 +1 +#", text)
    assert "Left out 1 junk image(s), of person -1: bounding_box_test/-1_c1s1_000200_00.jpg" in text
    assert "cmc  yes" in text and "fsp  no" in text and "All 5 images decode" in text
    (market_root / "query/0001_c1s1_000001_00.jpg.jpg").write_bytes(b"")
    assert "0001_c1s1_000001_00.jpg.jpg is not an image" in refusal("inspect", market_root)
