import csv
import datetime
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from reid_jax import FeatureSet, UserError
from reid_jax.data.layouts import load_dataset, table

CLEAN = """path,person,camera,split,time
door/1.jpg,guest_a,door,train,1.5
door/2.jpg,007,door,query,2
hall/3.jpg,7,hall,gallery,3.25
hall/4.jpg,Zoë,hall,gallery,40
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "people.csv").write_bytes(text.encode(encoding))
    return load_dataset(tmp_path / "people.csv")


def test_names_stay_as_typed(tmp_path):
    assert load(tmp_path, CLEAN).records.person.tolist() == ["guest_a", "007", "7", "Zoë"]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        CLEAN.replace("path,person,camera", " Path,PERSON ,Camera").replace("train", "Train"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Visitors, second week,,,\n\n" + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace("guest_a", '"guest_a"').replace("ë", "e\u0308"),
    ],
)
def test_a_spreadsheets_file_equals_the_clean_one(tmp_path, saved):
    assert load(tmp_path, saved).records.rows() == load(tmp_path, CLEAN).records.rows()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("camera,", "cam,", "no column for: camera. Rename 'cam' to 'camera'"),
        ("person", "Person ID", "Rename 'person id' to 'person'"),
        ("split", "subset", "Rename 'subset' to 'split'"),
        ("split", "splits", "Rename 'splits' to 'split'"),
        ("time", "timestamp", "Rename 'timestamp' to 'time'"),
        ("train,1.5", 'train,"1.5', "a quote that opens above"),
        ("time", "person", "person twice"),
        ("007,door", "007,", "line 3: no camera"),
        ("query", "test", "line 3: the split is 'test'"),
        ("guest_a", "guest,a", "line 2: more cells than columns"),
        ("1.5", "01/02/2024", "line 2: the time '01/02/2024'"),
        ("1.5", '"1,500"', "ambiguous"),
        ("40", "1.70671E+12", "line 5: .* lost its last digits"),
        ("40", "1.70671E+09", "line 5: .* lost its last digits"),
        ("40", "1706710000123", "too large for seconds"),
        ("guest_a", "1.23457E+11", "line 2: the person .* lost digits"),
        ("40", "2024-01-02T10:00", "line 5: .* after rows with seconds"),
        ("guest_a", "7", r"both training and test \(7\)"),
        ("hall/3.jpg", "hall/../door/2.jpg", "lines 3 and 4"),
        (CLEAN[CLEAN.index("\n") :], "", "no usable images"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises(UserError, match=f"people.csv.*{message}"):
        load(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_and_not_guessed(tmp_path, encoding):
    with pytest.raises(UserError, match="CSV UTF-8"):
        load(tmp_path, CLEAN, encoding)


def test_iso_times_are_compared_across_zones(tmp_path):
    text = (
        "path,person,camera,time\na,1,x,2024-01-02T10:00:30Z\nb,1,y,2024-01-02 11:00+01:00\nc,1,y"
    )
    first, second, unknown = load(tmp_path, text).records.time
    assert first - second == 30 and np.isnan(unknown)


def test_a_drawn_split_keeps_people_apart_in_any_row_order(tmp_path):
    rows = [f"{p}-{c}-{i}.jpg,p{p},c{c}\n" for p, c, i in np.ndindex(10, 3, 2)]
    forward, backward = (
        load(tmp_path, "path,person,camera\n" + "".join(r)) for r in (rows, rows[::-1])
    )
    assert dict(zip(forward.records.path, forward.records.split)) == dict(
        zip(backward.records.path, backward.records.split)
    )
    train, query = (forward.split(name).records for name in ("train", "query"))
    assert len(train) == 30 and len(query) == 15 and set(train.person).isdisjoint(query.person)


def test_written_names_are_not_formulas_and_read_back(tmp_path):
    records = load(tmp_path, CLEAN.replace("guest_a", "=1+1")).records
    table.write(tmp_path / "out.csv", records)
    assert ",'=1+1," in (tmp_path / "out.csv").read_text()
    assert load_dataset(tmp_path / "out.csv").records.rows() == records.rows()


def test_a_table_with_no_people_is_a_gallery_and_says_what_it_does_not_use(tmp_path):
    dataset = load(tmp_path, "id,path,camera,unused label\n1,a.jpg,door,x\n2,b.jpg,hall,x\n")
    assert dataset.records.split.tolist() == ["gallery"] * 2 and not dataset.seeded_split
    assert "Columns that are not used: 'id', 'unused label'." in dataset.notes


def test_crops_with_no_person_stay_out_of_a_drawn_split(tmp_path):
    labelled = "path,person,camera\n" + "".join(f"{p}{c},{p},{c}\n" for p, c in np.ndindex(8, 2))
    alone, mixed = load(tmp_path, labelled), load(tmp_path, labelled + "x,,yard\ny,,0\n")
    assert mixed.records.split.tolist() == [*alone.records.split, "gallery", "gallery"]
    assert mixed.split_anew(5).records.split[-2:].tolist() == ["gallery"] * 2


def test_a_crop_with_no_person_is_gallery_whatever_its_split(tmp_path):
    dataset = load(tmp_path, CLEAN + "x.jpg,,door,train\ny.jpg,,door,\n")
    assert dataset.records.split[-2:].tolist() == ["gallery"] * 2
    assert any("2 crop(s) have no person" in n and "1 are listed" in n for n in dataset.notes)


def with_times(tmp_path, *times):
    rows = "".join(f"{row}.jpg,door,{time}\n" for row, time in enumerate(times))
    return load(tmp_path, "path,camera,time\n" + rows).records.time.tolist()


@pytest.mark.parametrize("days", [(45322.58681, 45360.1), (45322.5, 45322.75), (45322, 45323)])
def test_a_spreadsheets_date_serials_are_not_read_as_seconds(tmp_path, days):
    with pytest.raises(UserError, match="date serials"):
        with_times(tmp_path, *days)


@pytest.mark.parametrize(
    "seconds", [(45322.04, 45380.52), (1706710000.25, 1706710000), ("1e+05", "1.706710001e+09")]
)
def test_seconds_that_only_resemble_a_spreadsheets_are_read(tmp_path, seconds):
    assert with_times(tmp_path, *seconds) == list(map(float, seconds))


def test_whole_numbers_that_pandas_wrote_as_floats_are_one_label(tmp_path):
    text = "path,person,camera,split\na,1.0,2.0,query\nb,1,2,gallery\nc,-1.0,2,gallery\n"
    records = load(tmp_path, text + "d,1.000,2.5,gallery\ne,1.20e+01,2,gallery\n").records
    assert records.person.tolist() == ["1", "1", "1.000", "12"]
    assert records.camera.tolist() == ["2", "2", "2.5", "2"]


LABELS = st.sampled_from(["1", "12", "007", "7", "Zoë", "a b", 'x;y,"z"', "NA"])
MOMENTS = st.datetimes(datetime.datetime(2001, 1, 1), datetime.datetime(2030, 1, 1))


@given(st.lists(st.tuples(LABELS, LABELS, MOMENTS), min_size=1, max_size=8))
def test_a_table_gives_the_same_records_in_every_format(rows):
    person, camera, moments = zip(*rows)
    seconds = [moment.replace(tzinfo=datetime.UTC).timestamp() for moment in moments]
    features = np.ones((len(rows), 2))
    spellings = (
        list,
        lambda labels: [f" {text}  " for text in labels],
        lambda labels: [f"{text}.0" if text in ("1", "12") else text for text in labels],
    )
    with tempfile.TemporaryDirectory() as name:
        folder, read = Path(name), []
        for spelled, times, delimiter, suffix in zip(
            spellings, (seconds, moments, map(datetime.datetime.isoformat, moments)), ",;\t", "cct"
        ):
            times, text = list(times), io.StringIO()
            cells = zip(range(len(rows)), spelled(person), spelled(camera), times)
            header = ("path", "person", "camera", "time")
            csv.writer(text, delimiter=delimiter).writerows([header, *cells])
            (folder / f"t.{suffix}sv").write_text(text.getvalue(), "utf-8")
            read.append(load_dataset(folder / f"t.{suffix}sv").records)
            np.savez(
                folder / "t.npz",
                gallery_features=features,
                gallery_person=spelled(person),
                gallery_camera=np.strings.encode(spelled(camera)),
                gallery_time=np.array(times, "M8[us]") if times == list(moments) else times,
            )
            read.append(FeatureSet.load(folder / "t.npz")["gallery"])
        for kind in (str, object):  # A matrix of padded characters, and a cell array.
            columns = {"label": np.array(person, kind), "cam": np.array(camera, kind)}
            columns |= {"f": features, "time": seconds}
            mat = {f"{s}_{key}": a for s in ("query", "gallery") for key, a in columns.items()}
            scipy.io.savemat(folder / "t.mat", mat)
            read.append(FeatureSet.load(folder / "t.mat")["gallery"])
    for each in read:
        assert (tuple(each.person), tuple(each.camera)) == (person, camera)
        np.testing.assert_allclose(each.time, seconds, rtol=0, atol=1e-5)


def test_other_tools_ways_with_junk_blanks_and_dates(tmp_path):
    rows = ["a.jpg,-1.000000,door,gallery,", "b.jpg,NA,door,gallery,", "c.jpg,2.0000,door,gallery,"]
    (tmp_path / "t.csv").write_text("\n".join(["path,person,camera,split,time", *rows]))
    dataset = load_dataset(tmp_path / "t.csv")
    assert dataset.records.person.tolist() == ["NA", "2"] and "label NA" in str(dataset.notes)
    (tmp_path / "t.csv").write_text("path,camera,time\na.jpg,door,2024013114")
    with pytest.raises(UserError, match="seconds or a date"):
        load_dataset(tmp_path / "t.csv")
