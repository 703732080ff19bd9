import re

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
        assert dataset.layout == "Market-1501" and "1 junk" in dataset.notes[0]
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


def test_duke_is_told_from_market(tmp_path):
    touch(tmp_path, *(f"{folder}/0005_c2_f0046985.jpg" for folder in market.FOLDERS.values()))
    assert load_dataset(tmp_path).layout == "DukeMTMC-reID"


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
    assert "cmc  yes" in text and "fsp  no" in text and "All 5 images decode" in text
    (market_root / "query/0001_c1s1_000001_00.jpg.jpg").write_bytes(b"")
    assert "0001_c1s1_000001_00.jpg.jpg is not an image" in refusal("inspect", market_root)
