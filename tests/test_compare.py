"""Sweeps, `compare`, and what a run says of each query."""

import csv
import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from conftest import ROOT, cli, feature_arrays, refusal, results_of, rows_by_key

from reid_jax import FeatureSet, Run

SWEEP = """
recipe = "features"
experiment = "fsp"
seeds = [0, 1, 2]
sweep = [{}, { data.normalize = true }]
eval.methods = ["single", "mean"]
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A sweep over features whose lengths mislead, with two views for a seed to choose from."""
    folder, arrays = tmp_path_factory.mktemp("sweep"), feature_arrays(people=40)
    rng = np.random.default_rng(0)
    for name in [name for name in arrays if name.startswith("query")]:
        arrays[name] = np.concatenate([arrays[name]] * 2)
    for name in ("query_features", "gallery_features"):
        arrays[name] += rng.normal(0, 0.5, arrays[name].shape)
        arrays[name] *= rng.uniform(0.3, 3, (len(arrays[name]), 1))
    np.savez(folder / "a_b&c.npz", **arrays)
    (folder / "try.toml").write_text(SWEEP)
    flags = [f"--config.data.features={folder / 'a_b&c.npz'}", "--workdir", folder / "runs"]
    cli("run", folder / "try.toml", *flags)
    return folder / "runs"


def compared(capsys, *args):
    capsys.readouterr()
    cli("compare", *args, "--format", "csv")
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_a_row_for_each_setting_with_the_mean_and_spread_of_its_seeds(swept, capsys):
    rows = compared(capsys, swept)
    assert [list(row.items())[:2] for row in rows] == [
        [("data.normalize", value), ("seeds", "3")] for value in ("false", "true")
    ]
    for row, name in zip(rows, ("", "data.normalize=true,")):
        own = [results_of(swept, f"try/{name}seed={seed}")["summary"][1] for seed in range(3)]
        for measure in ("rank1", "mAP"):
            values = [each[measure] for each in own]
            assert float(row[measure]) == pytest.approx(np.mean(values), abs=1e-3)
            assert float(row[f"{measure}_sd"]) == pytest.approx(np.std(values, ddof=1), abs=1e-3)
            assert np.ptp(values) > 0
    assert sorted(map(str, compared(capsys, swept / "try", "--against", "2"))) == sorted(
        map(str, rows)
    )


def test_the_paired_interval_is_that_of_a_plain_bootstrap_over_people(swept, capsys):
    runs = [swept / "try" / name for name in ("seed=0", "data.normalize=true,seed=0")]
    second = compared(capsys, *runs, "--method", "single")[1]
    tables = [list(csv.DictReader((run / "queries.csv").open())) for run in runs]
    gains = {}
    for a, b in zip(*tables):
        if a["k"] == "1":
            gains.setdefault(a["person"], []).append(float(b["single_AP"]) - float(a["single_AP"]))
    people = np.array([np.mean(each) for each in gains.values()])
    means = np.random.default_rng(1).choice(people, (4000, len(people))).mean(1)
    low, high = (float(second[f"mAP_gain_{end}"]) for end in ("low", "high"))
    assert high - low == pytest.approx(np.ptp(np.percentile(means, [2.5, 97.5])), rel=0.25)
    first = compared(capsys, *runs, "--method", "single", "--against", runs[1])[0]
    gap = float(second["mAP"]) - float(first["mAP"])
    assert 0 < low < float(second["mAP_gain"]) < high
    assert (float(second["mAP_gain"]), float(first["mAP_gain"])) == pytest.approx(
        (gap, -gap), abs=0.01
    )


def test_runs_on_other_people_get_no_interval_and_text_stays_text(swept, run, capsys):
    rows = compared(capsys, swept, run, "--method", "mean")
    assert [bool(row["mAP_gain"]) for row in rows] == [False, True, False]
    cli("compare", swept, run, "--format", "latex")
    latex = capsys.readouterr().out
    assert r"a\_b\&c.npz" in latex and r"$\pm$" in latex and latex.count(r"\\") == 4
    assert "names 2 of the 2" in refusal("compare", swept, "--against", swept)
    assert "holds no finished run" in refusal("compare", swept / "absent")
    assert "has figures for max" in refusal("compare", swept, "--method", "max")


def test_data_counts_by_its_content_and_not_its_path(swept, tmp_path, capsys):
    def scored(seed):
        flags = [f"--config.data.features={copy}", "--config.eval.methods=mean"]
        cli("run", "fsp:features", *flags, f"--config.seed={seed}", "--workdir", tmp_path / "runs")

    copy = shutil.copy(swept.parent / "a_b&c.npz", tmp_path / "copy.npz")
    scored(7)
    assert [row["seeds"] for row in compared(capsys, swept, tmp_path / "runs")] == ["4", "3"]
    np.savez(copy, **feature_arrays())
    scored(8)
    rows = compared(capsys, tmp_path / "runs")
    assert [row["seeds"] for row in rows] == ["1", "1"] and rows[0]["data"] != rows[1]["data"]


def test_an_accelerators_precision_is_not_pooled_with_a_cpus(run, tmp_path, capsys):
    results = results_of(run)
    results["meta"]["config"]["seed"] += 1
    seeds = []
    for kind in ("2 x cpu", "1 x NVIDIA H100 80GB HBM3"):
        results["meta"]["devices"] = f"{kind} in 1 process(es)"
        (tmp_path / "results.json").write_text(json.dumps(results))
        seeds.append([row["seeds"] for row in compared(capsys, run / "fsp", tmp_path)])
    assert seeds == [["2"], ["1", "1"]]


def test_a_released_run_is_compared_too(tmp_path, capsys):
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (row,) = compared(capsys, tmp_path / "finished/fsp/results.json", "--method", "mean")
    summary = {each["method"]: each for each in results_of(tmp_path / "finished")["summary"]}
    assert (row["seeds"], float(row["mAP"])) == ("1", summary["mean"]["mAP"])


def test_each_querys_ap_the_camera_table_and_the_worst_equal_plain_loops(run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "copy")
    flags = json.loads((run / "fsp/results.json").read_text())["meta"]["config"]["data"]
    cli(
        "run",
        "cmc",
        f"--config.model={run}",
        f"--config.data.generated_people={flags['generated_people']}",
        "--workdir",
        workdir,
    )
    features = FeatureSet.load(Run.load(workdir).stages["features"])
    query, gallery = features["query"], features["gallery"]

    def precision(row, listed):
        order = np.argsort(np.linalg.norm(listed.features - query.features[row], axis=1))
        hits = listed.person[order] == query.person[row]
        return (
            100 * (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean() if hits.any() else None
        )

    expected = {
        query.path[row]: precision(
            row, gallery[(gallery.person != person) | (gallery.camera != camera)]
        )
        for row, (person, camera) in enumerate(zip(query.person, query.camera))
    }
    rows = list(csv.DictReader((workdir / "cmc/queries.csv").open()))
    written = {row["query"]: float(row["single_AP"]) for row in rows}
    assert written == pytest.approx({k: v for k, v in expected.items() if v}, abs=1e-3)
    reported = rows_by_key(results_of(workdir, "cmc")["rows"])["cmc", "single", 1]
    assert np.mean(list(written.values())) == pytest.approx(reported["mAP"], abs=1e-3)

    page, worst = (
        (workdir / "cmc/report.html").read_text(),
        min(rows, key=lambda r: float(r["single_AP"])),
    )
    assert f"{worst['person']} in {worst['camera']}: AP {float(worst['single_AP']):.1f}" in page
    pair = [
        precision(r, gallery[gallery.camera == "hall"])
        for r in np.flatnonzero(query.camera == "gate")
    ]
    assert (
        f"/ {np.mean(list(filter(None, pair))):.1f}<"
        in page.split("<td>gate</td>")[1].split("</tr>")[0]
    )
    assert page.split("last map is active")[1].count("<img") == 24
