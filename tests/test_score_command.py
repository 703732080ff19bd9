import json

import numpy as np
import pytest
import scipy.io
from conftest import cli, feature_arrays, python, refusal

from reid_jax import FeatureSet, UserError, score


def test_score_prints_tables_and_writes_the_same_rows(feature_file, tmp_path, capsys):
    cli("score", feature_file, "--json", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert rows == score(feature_file)["rows"]
    assert len({(row["protocol"], row["method"], row["k"]) for row in rows}) == len(rows) == 31
    assert f"{rows[-1]['rank1']:.1f} / {rows[-1]['mAP']:.1f}" in capsys.readouterr().out


def test_reranking_replaces_the_plain_row(feature_file):
    (plain,), (reranked,) = (score(feature_file, ["cmc"], rerank=r)["rows"] for r in (False, True))
    assert reranked["reranked"] and reranked["method"] == "single"
    assert reranked["mAP"] != plain["mAP"]


def test_normalize_equals_the_unit_mean(feature_file):
    unit = score(feature_file, ["vsp"], ["unit_mean"])["rows"]
    normalized = score(feature_file, ["vsp"], ["mean"], normalize=True)["rows"]
    assert [row["mAP"] for row in normalized] == [row["mAP"] for row in unit]


def test_layumis_mat_and_float16_give_the_same_rows(tmp_path):
    arrays = feature_arrays()
    half = {key: value.astype("f2") for key, value in arrays.items() if "features" in key}
    exact = arrays | {key: value.astype("f8") for key, value in half.items()}
    names = {"f": "features", "label": "person", "cam": "camera"}
    mat = {
        f"{s}_{a}": exact[f"{s}_{b}"].astype(float)
        for s in ("query", "gallery")
        for a, b in names.items()
    }
    scipy.io.savemat(tmp_path / "result.mat", mat)
    expected = score(exact, ["cmc"])["rows"]
    assert score(tmp_path / "result.mat", ["cmc"])["rows"] == expected
    assert score(arrays | half, ["cmc"])["rows"] == expected


def with_nan(features):
    return np.where(np.arange(len(features))[:, None] == 3, np.nan, features)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("query_features", with_nan, "`query_features` has NaN or infinity in rows 3"),
        ("query_features", lambda a: a[:, :5], "`query_features` is 5 wide"),
        ("query_features", lambda a: a[0], "`query_features` is float32 of shape (16,)"),
        ("gallery_camera", lambda a: a[1:], "`gallery_camera` has"),
        ("gallery_person", lambda a: a.astype(object), "`gallery_person`"),
        ("gallery_person", lambda a: a + 0.5, "whole numbers or text"),
        ("gallery_camera", None, "`gallery_camera` is missing"),
        ("query_person", lambda a: ["", *map(str, a[1:])], "`query_person` is empty in rows 0"),
        ("query_person", None, "no `query_person`"),
        ("query_features", None, "no `query_features`"),
        ("format_version", lambda _: 2, "format version 2"),
        ("format_version", lambda _: "new", "must be a number"),
        ("query_features", lambda a: a * 1e20, "e+20, where distances cannot be computed"),
        ("query_features", lambda a: a * 1e-25, "e-25, where distances cannot be computed"),
        ("query_time", lambda a: 1.7e12 + a, "too large for seconds"),
    ],
)
def test_a_faulty_array_is_named(tmp_path, key, change, message):
    arrays = feature_arrays()
    old = arrays.pop(key, None)
    np.savez(tmp_path / "bad.npz", **arrays, **({key: change(old)} if change else {}))
    error = refusal("score", tmp_path / "bad.npz")
    assert message in error and "bad.npz" in error


def test_other_mistakes_get_one_message(feature_file, tmp_path):
    (tmp_path / "cut.npz").write_bytes(feature_file.read_bytes()[:500])
    assert "not a whole .npz" in refusal("score", tmp_path / "cut.npz")
    assert "not a file" in refusal("score", tmp_path / "absent.npz")
    assert "Choose from" in refusal("score", feature_file, "--methods", "median")
    assert "need training" in refusal("score", feature_file, "--methods", "gru")
    assert "overwritten" in refusal("score", feature_file, "--json", feature_file)


def test_a_saved_file_reads_back_whole(tmp_path):
    arrays = feature_arrays()
    names = np.array(["007", "7", "<é>"])[arrays["gallery_person"] % 3]
    FeatureSet.from_arrays(arrays | {"gallery_person": names, "model": "m"}).save(
        tmp_path / "f.npz"
    )
    loaded = FeatureSet.load(tmp_path / "f.npz")
    assert loaded.model == "m" and (loaded["gallery"].person == names).all()
    np.testing.assert_array_equal(loaded["train"].time, arrays["train_time"])


def test_help_and_score_import_no_framework(feature_file):
    code = """
import sys
from reid_jax.commands import main
assert "numpy" not in sys.modules
main(["score", sys.argv[1]])
print(sorted({"jax", "tensorflow", "scipy", "matplotlib"} & set(sys.modules)))
"""
    assert python(code, feature_file).endswith("[]\n")


def test_unlabelled_crops_are_ranked_but_never_sought_or_learned_from():
    arrays = feature_arrays()
    people = arrays["gallery_person"].astype(str)
    unlabelled, strangers = (np.where(np.arange(len(people)) % 5, people, x) for x in ("", "x"))
    rows = [score(arrays | {"gallery_person": each})["rows"] for each in (unlabelled, strangers)]
    assert rows[0] == rows[1]
    train = np.where(arrays["train_person"] == 0, "", arrays["train_person"].astype(str))
    seen = FeatureSet.from_arrays(arrays | {"train_person": train}).training(held_out=False)
    assert len(seen) == (train != "").sum() < len(train)


def test_score_counts_junk_and_the_arrays_that_it_does_not_use(tmp_path, capsys):
    arrays = feature_arrays() | {"format_version": "1.0", "gallery_times": [0]}
    arrays["gallery_person"][[2, 5]] = -1
    np.savez(tmp_path / "f.npz", **arrays)
    cli("score", tmp_path / "f.npz", "--protocols", "cmc")
    assert capsys.readouterr().err.splitlines() == [
        f"{tmp_path}/f.npz: Left out 1 unused array(s): gallery_times.",
        f"{tmp_path}/f.npz: Left out 2 junk gallery row(s), of person -1: 2, 5.",
    ]


def test_date_serials_are_told_from_seconds_over_the_whole_file():
    arrays = feature_arrays()
    serials = {key: 45322 + arrays[key] / 86400 for key in arrays if key.endswith("time")}
    with pytest.raises(UserError, match="date serials"):
        FeatureSet.from_arrays(arrays | serials)
    one = FeatureSet.from_arrays(arrays | {"query_time": serials["query_time"]})
    np.testing.assert_array_equal(one["query"].time, serials["query_time"])
