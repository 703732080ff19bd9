"""A report says what it found, and can be read."""

import base64
import html
import io
import itertools
import re
import warnings

import numpy as np
import pytest
from conftest import cli, feature_arrays, python, results_of
from PIL import Image, ImageColor

from reid_jax import progress
from reid_jax.data.layouts import read_dataset
from reid_jax.evaluation.score import score_with_sums
from reid_jax.matching.methods import GRUS, METHODS
from reid_jax.report import plots
from reid_jax.report.colours import COLOURS, colour
from reid_jax.report.diagnosis import camera_table
from reid_jax.report.findings import Contest
from reid_jax.report.page import render
from reid_jax.report.protocol_sections import protocol_finding, protocol_sections
from reid_jax.report.rows import cmc_plot, row_table, with_interval
from reid_jax.report.sections import Line, Plot, Strip, Strips, Table

COMPARED = ("single", "mean", "max", "score", "max_prob", "unit_mean", "adaptive", "adaptive_time")
CAMERAS = [
    f"{name}{number}"
    for number in range(12)
    for name in ("North terminal, departures level, escalator ", "東京駅八重洲北口改札前の上り側")
]


def around(value, spread=0.0):
    """Return a figure, and resamples of it whose 95% interval reaches `spread` to each side."""
    return value + spread * np.append(0, np.linspace(-1, 1, 2001) / 0.95)


def drawn(page):
    return [base64.b64decode(each).decode() for each in re.findall('svg.xml;base64,(.*?)"', page)]


@pytest.fixture(scope="module")
def scored():
    return score_with_sums(feature_arrays(cameras=6, noise=1.3), ["fsp"], COMPARED)


@pytest.fixture(scope="module")
def report(scored):
    results, sums = scored
    sections = protocol_sections(sums, results["rows"], results["summary"])
    return render("fsp", protocol_finding(sums, results["rows"]), [], sections)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"single": around(50, 2)}, "`single` has mAP 50.0 [48.0, 52.0]"),
        (
            {"max": around(40), "mean": around(50), "gru": around(53, 1)},
            "`gru` has the best mAP (53.0), 3.0 [2.0, 4.0] above `mean`",
        ),
        (
            {"mean": around(50), "gru": around(51, 2)},
            "`gru` has the best mAP (51.0), 1.0 [-1.0, 3.0] above `mean` "
            "(the interval includes zero)",
        ),
        (
            {"mean": around(50), "max": around(52.5), "gru": around(53, 1)},
            "`gru` has the best mAP (53.0), 3.0 [2.0, 4.0] above `mean`, "
            "but not clearly better than `max`",
        ),
        (
            {"max": around(40), "score": around(49.97, 0.01), "mean": around(50)},
            "`mean` has the best mAP (50.0), 0.03 [0.02, 0.04] above `score`",
        ),
        ({"mean": around(50), "gru": around(50)}, "`mean` and `gru` tie for the best mAP (50.0)"),
        (
            {"mean": around(50), "max": around(53, 1), "gru": around(53, 5)},
            "`max` and `gru` tie for the best mAP (53.0), and `max` is 3.0 [2.0, 4.0] above `mean`",
        ),
        (
            {"adaptive_time+max": around(90, 5), "mean": around(50), "gru": around(53, 1)},
            "`gru` has the best mAP (53.0) on equal terms, 3.0 [2.0, 4.0] above `mean`; "
            "`adaptive_time+max`, which also uses the unlabelled gallery and travel times, "
            "is 40.0 [35.0, 45.0] above `mean`",
        ),
        (
            {"single": around(50), "adaptive": around(47, 1)},
            "`single` has mAP 50.0; `adaptive`, which also uses the unlabelled gallery, "
            "is 3.0 [2.0, 4.0] below `single`",
        ),
    ],
)
def test_the_finding_says_who_won_and_how_surely(scores, expected):
    assert Contest("mAP", scores).finding("Here") == f"Here, {expected}."


def test_with_nothing_to_fuse_the_finding_is_of_a_single_query(tmp_path, capsys):
    arrays = feature_arrays()
    first = np.unique(arrays["query_person"], return_index=True)[1]
    arrays |= {name: arrays[name][first] for name in arrays if name.startswith("query")}
    np.savez(tmp_path / "f.npz", **arrays)
    cli("score", tmp_path / "f.npz")
    text = capsys.readouterr().out
    assert text.startswith("With a single query") and text.index("Single") < text.index("Variable")


def test_score_opens_with_the_finding_that_its_figures_give(feature_file, tmp_path, capsys):
    (tmp_path / "fsp").mkdir()
    cli("score", feature_file, "--methods=mean,single", "--json", tmp_path / "fsp/results.json")
    summary = results_of(tmp_path)["summary"]
    mean, single = (row for row in summary if row["protocol"] == "fsp")
    low, high = single["mAP_vs_mean_ci"]
    assert capsys.readouterr().out.startswith(
        f"With two or more views under the Fixed Set Protocol, `mean` has the best mAP "
        f"({mean['mAP']:.1f}), {-single['mAP_vs_mean']:.1f} [{-high:.1f}, {-low:.1f}] above "
        "`single`.\n"
    )


def test_reranking_counts_as_more_information():
    results, sums = score_with_sums(feature_arrays(), ["cmc"], ["single", "unit_mean"], rerank=True)
    assert "`single`, which also uses the unlabelled" in protocol_finding(sums, results["rows"])


def test_a_method_keeps_its_colour():
    assert {*METHODS, *GRUS} <= set(COLOURS) and len(set(COLOURS.values())) == len(COLOURS)
    names = ["mean", "max", "mine.Fusion"]
    for order in (names, names[:0:-1]):
        lines = {name: Line([1, 2], [0, 1 + index]) for index, name in enumerate(order)}
        (axes,) = plots.figure(Plot("", "", "", lines)).axes
        ends = {line.get_color(): line.get_ydata()[-1] for line in axes.lines}
        assert ends == {colour(name): line.y[-1] for name, line in lines.items()}
    elsewhere = python("from reid_jax.report.colours import colour; print(colour('mine.Fusion'))")
    assert elsewhere.strip() == colour("mine.Fusion") != colour("mine.Other")


def test_a_few_methods_are_drawn_and_the_rest_are_a_click_away(report):
    figures = re.findall("<figure>(.*?)<details>(.*?)</figure>", report, re.DOTALL)
    assert len(figures) == 3 and "<script" not in report
    for parts in figures:
        few, every = ({n for n in COMPARED if colour(n) in drawn(part)[0]} for part in parts)
        assert {"mean", "adaptive", "adaptive_time"} <= few and len(few) <= 5
        assert every == set(COMPARED)


def test_equal_lines_do_not_hide_each_other():
    """The third has points of its own, and joins the others for the right half."""
    equal, other = Line([1, 2, 3], [0, 10, 10]), Line([1, 1.7, 2.4, 3], [5, 10, 10, 10])
    plot = Plot("", "", "", {"mean": equal, "gru": equal, "adaptive": other})
    plots.figure(plot).savefig(picture := io.BytesIO(), format="png", dpi=100)
    pixels = np.asarray(Image.open(picture).convert("RGB"))[:, 340:480]
    for name in plot.lines:
        assert (pixels == ImageColor.getrgb(colour(name))).all(2).any(0).sum() > 20, name
    assert "take turns" in plots.caption(plot)


@pytest.mark.parametrize("misses", [0.3, 0.7, 0.9])
def test_a_cmc_curve_rises_over_much_of_its_plot(misses):
    curve = 100 * (1 - misses ** np.arange(1, 51))
    (axes,) = plots.figure(cmc_plot("", [{"method": "mean", "cmc": curve.tolist()}])).axes
    axes.autoscale_view()
    risen = np.argmax(curve - curve[0] >= 0.8 * np.ptp(curve)) + 1
    assert (axes.transData + axes.transAxes.inverted()).transform((risen, 0))[0] > 0.5


def test_headers_are_words(report):
    headers = set(re.findall("<th>(.*?)</th>", report))
    assert {"rank-1", "views", "mAP gain over mean"} <= headers
    assert not [each for each in headers if re.search(r"_|rank\d|\bk\b", each)]
    assert row_table("", [], ["mAP_vs_previous", "a_new_key"]).header == [
        "mAP gain over one view fewer",
        "a new key",
    ]


def test_the_page_says_what_its_marks_mean(report):
    banded = Plot("", "", "", {"mean": Line([1, 2], [1, 2], [(0, 2), (1, 3)])})
    ranked = Strips("", [Strip("", [b""], [b""], [True])])
    marked, plain = (render("", "", [], each) for each in ([banded, ranked], [Strips("")]))
    assert "Brackets hold 95% intervals" in report
    assert "Bands are 95% intervals" in marked and "green border marks a true match" in marked
    assert not re.search("Brackets|Bands|green border", plain)


def test_no_table_of_intervals_overflows(report, tab):
    for width in (1366, 768):
        tab.set_viewport_size({"width": width, "height": 768})
        tab.set_content(report.replace("<details>", "<details open>"))
        ends = "[...document.querySelectorAll('th')].map(th => th.getBoundingClientRect().right)"
        assert max(tab.evaluate(ends)) <= tab.evaluate(
            "document.querySelector('h1').getBoundingClientRect().right + 1"
        )


def test_a_long_header_keeps_to_its_column(tab):
    table = Table("", ["query", "car_park_level_minus_two_pay_station", "gate"], [["gate", 1, 2]])
    tab.set_content(render("", "", [], [table]))
    assert tab.locator("th").nth(1).evaluate("th => th.scrollWidth <= th.clientWidth")


def test_a_header_of_one_word_is_not_broken(tab):
    tab.set_content(render("", "", [], [Table("", ["arm", "confirmations"], [["mean", 1]])]))
    lines = "th => (r => (r.selectNodeContents(th), r.getClientRects().length))(new Range())"
    assert tab.locator("th").nth(1).evaluate(lines) == 1


def test_a_plot_may_have_no_points_or_one():
    sparse = [{}, {"": Line([], [])}, {"a": Line([1], [2]), "b": Line([], [])}]
    assert len(drawn(render("", "", [], [Plot("", "", "", each) for each in sparse]))) == 3


def test_long_and_japanese_names_stay_text_and_apart(tab):
    plot = Plot("", "camera", "mAP", {"mean": Line(CAMERAS, range(len(CAMERAS)))})
    with warnings.catch_warnings(action="error"):
        (picture,) = drawn(render("", "", [], [plot]))
    tab.set_content(picture)
    letters = "".join("".join(tab.locator("text").all_text_contents()).split())
    assert all(name.replace(" ", "") in letters for name in CAMERAS)
    boxes = "[...document.querySelectorAll('text')].map(t => t.getBoundingClientRect().toJSON())"
    for a, b in itertools.combinations(tab.evaluate(boxes), 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert across <= 0 or abs(a["top"] - b["top"]) >= 12  # The font's size.


def test_long_camera_names_are_numbered_in_a_table_of_pairs():
    table = camera_table(CAMERAS, np.zeros((24, 24, 2)), "mean")
    assert table.header[-1] == "24" and table.rows[-1][0] == f"24. {CAMERAS[-1]}"


def test_japanese_names_line_up_in_the_terminal():
    lines = str(Table("", ["camera", "n"], [["入口", 1], ["gate", 2]])).splitlines()
    assert lines[-2:] == ["入口    1", "gate    2"]


def test_the_operators_report_counts_scans_and_tells_methods_apart(tmp_path, capsys):
    np.savez(tmp_path / "f.npz", **feature_arrays(noise=0.8))
    flags = [f"--config.data.features={tmp_path}/f.npz", "--config.eval.methods=single,mean,max"]
    cli("run", "operator_loop:features", *flags, "--workdir", tmp_path)
    out, page = capsys.readouterr().out, (tmp_path / "operator_loop/report.html").read_text()
    summary = results_of(tmp_path, "operator_loop")["summary"]
    best = min(summary, key=lambda row: row["wrong_crops"])
    finding = out.splitlines()[0]
    assert f"`{best['method']}` has the lowest count of wrong crops" in finding
    opening = re.search(r"</h1>\s*<p.*?>(.*?)</p>", page)[1]
    assert html.unescape(re.sub("</?code>", "`", opening)) == finding
    assert all(f" {row['wrong_crops']:.3f} [" in out for row in summary)
    assert "<th>scans</th>" in page and "queries" not in "".join(re.findall("<th>.*</th>", page))


def test_nothing_is_minus_zero():
    row = {"a_vs_mean": -0.01, "a_vs_mean_ci": [-0.02, -0.0], "b": -0.01}
    assert with_interval(row, "a_vs_mean") == "+0.0 [+0.0, +0.0]"
    assert row_table("", [row], ["b"]).rows == [["0.0"]]


def test_two_csv_files_in_one_folder_have_their_own_names(tmp_path):
    Image.new("RGB", (8, 16)).save(tmp_path / "a.png")
    for name in ("day.csv", "night.csv"):
        (tmp_path / name).write_text("path,person,camera\na.png,1,gate\n")
        assert read_dataset(tmp_path / name).title == f"CSV at {tmp_path / name}"


def test_a_log_gets_a_few_plain_lines_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", itertools.count().__next__)  # A second a step.
    with progress.progress_bar("quick", 5, "step") as bar:
        bar.update(5)
    with progress.progress_bar("backbone", 3600, "step") as bar:
        for _ in range(3600):
            bar.set_postfix({"loss": 0.25}, refresh=False)
            bar.update()
    first, *between, last, end = capsys.readouterr().err.split("\n")
    assert first == "backbone: 20 of 3,600 in 0:00:20, 0:59:40 left, loss 0.25"
    assert last == "backbone: 3,600 of 3,600 in 1:00:00, loss 0.25"
    assert len(between) < 10 and all(map(str.isprintable, between)) and not end
