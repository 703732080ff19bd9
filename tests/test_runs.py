import json
import re
import shutil

import filelock
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import QUICK, cli, feature_arrays, python, refusal, results_of, rows_by_key

from reid_jax import FeatureSet, Run, UserError, files, score
from reid_jax.data import pedestrians
from reid_jax.matching.methods import COMPARED
from reid_jax.workdir.checkpoints import Checkpoints

FEATURES = ["--config.fusion.steps=20", "--config.fusion.width=16", "--config.fusion.batch_size=8"]


@pytest.fixture
def workdir(run, tmp_path):
    return shutil.copytree(run, tmp_path / "moved")


def stages(workdir):
    return sorted(path.name.split("-")[0] for path in (workdir / "stages").iterdir())


def test_the_main_job_trains_and_reports(run):
    results = results_of(run)
    rows = rows_by_key(results["rows"])
    assert set(rows) == {("fsp", method, k) for method in COMPARED for k in range(1, 5)}
    assert 20 < rows["fsp", "mean", 1]["mAP"] < rows["fsp", "mean", 4]["mAP"] < 100
    assert rows["fsp", "gru", 4]["mAP"] > 20
    assert results["meta"]["steps_trained"] == 60 + 2 * 20
    assert "generated" in results["meta"]["data"]
    page = (run / "fsp/report.html").read_text()
    assert "image/svg+xml" in page and "image/jpeg" in page and 'src="http' not in page
    assert len(list(run.glob("tensorboard/*/*/events.*"))) == 3


def test_its_feature_file_scores_the_same(run):
    scored = rows_by_key(score(Run.load(run).stages["features"], ["fsp"], ["mean"])["rows"])
    reported = rows_by_key(results_of(run)["rows"])
    assert all(row["cmc"] == reported[key]["cmc"] for key, row in scored.items())


@pytest.mark.parametrize(("name", "flags"), [("vsp", []), ("cmc", ["--config.eval.rerank"])])
def test_eval_only_reuses_every_stage_of_a_moved_workdir(workdir, name, flags):
    before = stages(workdir)
    cli("run", name, *QUICK, *flags, "--workdir", workdir, "--eval_only")
    results = results_of(workdir, name)
    assert results["meta"]["steps_trained"] == 0 and stages(workdir) == before
    assert {row["protocol"] for row in results["rows"]} == {name}
    assert "gru_mloss" in Run.load(workdir).stages


def test_a_new_fusion_setting_reuses_the_backbone(workdir):
    flags = ["run", "fsp", *QUICK, "--workdir", workdir, "--config.fusion.m_weight=1"]
    assert "stages/fusion-" in refusal(*flags, "--eval_only")
    cli(*flags, "--config.eval.methods=gru,gru_mloss")
    assert results_of(workdir)["meta"]["steps_trained"] == 20
    assert stages(workdir) == ["backbone", "features", "fusion", "fusion", "fusion"]
    assert len(list(workdir.glob("manifests/*"))) == 2


def test_changed_settings_or_pixels_never_reuse_a_backbone(workdir):
    flags = ["run", "cmc", *QUICK, "--workdir", workdir, "--eval_only"]
    assert "stages/backbone-" in refusal(*flags, "--config.backbone.augment.flip=0")
    seen = Run.load(workdir).features().training(held_out=False)
    first, second = (workdir / "pedestrians-45" / path for path in seen.path[:2])
    shutil.copy(first, second)
    assert "stages/backbone-" in refusal(*flags)


def test_a_finished_run_is_evaluated_on_other_data(run, tmp_path):
    pedestrians.generate(files.absolute(tmp_path / "other"), 12, seed=1)
    flags = [
        f"--config.model={run}",
        f"--config.data.root={tmp_path}/other",
        "--config.data.resplit",
    ]
    more = ["--config.eval.splits=2", "--config.eval.methods=single", "--config.eval.single_shot"]
    cli("run", "cmc", *flags, *more, "--workdir", tmp_path)
    (row,) = results_of(tmp_path, "cmc")["rows"]
    assert row["protocol"] == "single_shot" and len(set(row["rank1_by_split"])) == 2
    assert {"gru", "home_features"} < set(Run.load(tmp_path).stages)
    assert stages(tmp_path) == ["features"] * 2 and len(list(tmp_path.glob("splits/*.csv"))) == 2


def test_the_features_recipe_needs_no_tensorflow(feature_file, tmp_path):
    code = "import sys, reid_jax.commands as c; c.main(); print('tensorflow' in sys.modules)"
    flags = [
        f"--config.data.features={feature_file}",
        "--config.eval.methods=gru_mloss",
        "--config.fusion.residual=false",  # On so few people, the residual one stops at once.
        "--profile",
    ]
    assert python(code, "run", "fsp:features", *FEATURES, *flags, cwd=tmp_path).endswith("False\n")
    assert results_of(tmp_path / "runs/features")["rows"][-1]["mAP"] > 50
    assert list(tmp_path.glob("runs/features/tensorboard/*/*/plugins/profile/*/*"))


def test_a_gru_remembers_that_its_features_were_normalised(feature_file, tmp_path):
    flags = ["run", "fsp:features", f"--config.data.features={feature_file}", *FEATURES]
    flags += ["--config.eval.methods=gru", "--config.fusion.residual=false", "--workdir", tmp_path]
    cli(*flags, "--config.data.normalize")
    trained = results_of(tmp_path)["rows"]
    cli(*flags, f"--config.model={tmp_path}")
    assert [row["mAP"] for row in results_of(tmp_path)["rows"]] == [row["mAP"] for row in trained]


def test_every_study_gives_rows_over_its_seeds(feature_file, tmp_path):
    flags = [
        "--config.studies.seeds=2",
        "--config.studies.m_weights=0.01,10",
        "--config.studies.test_orders=4",
    ]
    data = f"--config.data.features={feature_file}"
    cli("run", "studies:features", data, *FEATURES, *flags, "--workdir", tmp_path)
    results = results_of(tmp_path, "studies")
    assert results["meta"]["steps_trained"] == 20 * 2 * 5  # Three weights, and two more orders.

    def rows(study, **where):
        return [r for r in results["rows"] if r["study"] == study and where.items() <= r.items()]

    plain = rows_by_key(score(feature_file, ["fsp"], ["mean"])["rows"])["fsp", "mean", 3]
    assert rows("m_loss", method="mean", k=3)[0]["mAP"] == pytest.approx(plain["mAP"])
    assert all(
        len(set(row["mAP_by_seed"])) == 2 for row in rows("m_weight") + rows("training_order")
    )
    assert rows("test_order", k=3)[0]["mAP_spread"] > 0
    assert rows("gallery_repeats", gallery="once", k=3)[0]["mAP_vs_default"] != 0
    ratios, ranks = (rows(study, method="mean") for study in ("distance_ratio", "first_rank"))
    assert 1 < ratios[0]["ratio"] < ratios[-1]["ratio"]
    assert ranks[0]["first_rank"] > ranks[-1]["first_rank"] >= 1
    assert [row["gallery"] for row in rows("gallery_camera", method="gru")] == list("0123")
    best = max((row for row in rows("m_loss") if "k" not in row), key=lambda row: row["mAP"])
    finding = f'"finding">With two or more views, <code>{best["method"]}</code> has the best mAP'
    assert finding in (tmp_path / "studies/report.html").read_text()


def test_names_stay_text_in_the_report(tmp_path):
    arrays = feature_arrays()
    cameras = np.array(["<script>", "$\\frac{$", "=1+1", "é"])
    np.savez(
        tmp_path / "<b>.npz", **{k: cameras[v] if "camera" in k else v for k, v in arrays.items()}
    )
    flags = ["--config.studies.seeds=1", "--config.studies.names=gallery_camera"]
    cli(
        "run",
        "studies:features",
        f"--config.data.features={tmp_path}/<b>.npz",
        *FEATURES,
        *flags,
        "--workdir",
        tmp_path,
    )
    page = (tmp_path / "studies/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["fsp", "--config.data.root=x"], "needs a recipe.*paper, small"),
        (["fsp:small"], "needs --config.data.root"),
        (["cmc:features", "--config.data.features=x", "--config.data.validation=9"], "to images"),
        (["fsp:huge"], "Unknown recipe"),
        (["fsp:features"], "go together"),
        (["nothing.py"], "no config file"),
        (["fsp", "--config.backbone.step=3"], "Did you mean backbone.steps"),
        (["fsp", "--config.backbone.steps=many"], "must be a whole number"),
        (["fsp", "--config.backbone.steps=0"], "at least 1"),
        (["fsp", "--config.eval.rerank", "maybe"], "true or false"),
        (["fsp", "--config.operator.pages=2"], "no setting operator.pages"),
        (["fsp", "--config.model=nowhere"], "no finished run"),
        (["cmc:features", "--config.data.features=x", "--config.backbone.steps=9"], "no effect"),
        (["cmc:demo", "--config.data.root=x", "--config.data.similar_clothes"], "no effect"),
        (["cmc", "--config.data.validation_seed=1"], "no effect"),
        (["cmc", "--config.data.test_people=9"], "no effect, as the data has its own split"),
    ],
)
def test_a_mistaken_command_is_explained(flags, message, tmp_path):
    assert re.search(message, refusal("run", *flags, "--workdir", tmp_path))


def test_flags_mean_what_they_say(capsys):
    flags = [
        "--config.backbone.flip_average",
        "false",
        "--config.backbone.size=(96, 48)",
        "--config.seed",
        "3",
    ]
    cli("run", "fsp", *flags, "--show_config")
    config = json.loads(capsys.readouterr().out)
    assert (config["backbone"]["flip_average"], config["backbone"]["size"], config["seed"]) == (
        False,
        [96, 48],
        3,
    )


def rewritten(people, tmp_path, change):
    header, *rows = (line.split(",") for line in (people / "records.csv").read_text().splitlines())
    rows = [change([f"{people}/{row[0]}", *row[1:]]) for row in rows]
    (tmp_path / "own.csv").write_text("\n".join(",".join(row) for row in [header, *rows] if row))
    return [f"--config.data.root={tmp_path}/own.csv", "--workdir", tmp_path / "run"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: [*row[:2], "door", *row[3:]], "exclude_same_camera"),
        (
            lambda row: row if row[3] != "query" or row[2] in ("gate", "hall") else None,
            "max_query_cameras=2",
        ),
        (lambda row: row if row[3] != "train" or row[2] == "gate" else None, "two cameras or more"),
        (lambda row: row if row[3] != "train" or row[1] < "walker_009" else None, "needs 8 people"),
        (lambda row: row if row[3] != "train" else None, "needs training people"),
        (
            lambda row: [row[0].replace("003_0", "absent"), *row[1:]],
            "walker_absent.jpg cannot be read",
        ),
    ],
)
def test_unusable_data_is_refused_before_the_first_step(people, tmp_path, change, message):
    assert message in refusal("run", "fsp:demo", *rewritten(people, tmp_path, change))
    assert not (tmp_path / "run/stages").exists()


def test_a_cut_off_test_image_is_named_first_or_skipped_on_request(workdir):
    image = workdir / "pedestrians-45" / Run.load(workdir).features()["gallery"].path[0]
    image.write_bytes(image.read_bytes()[:700])
    flags = ["run", "cmc", *QUICK, "--workdir", workdir]
    assert f"{image} is damaged" in refusal(*flags, "--config.seed=1")
    assert stages(workdir).count("backbone") == 1
    cli(*flags, "--config.data.skip_bad_images", "--eval_only")
    assert "Left out 1 bad image(s): " in results_of(workdir, "cmc")["meta"]["notes"][-1]


def test_a_nan_loss_names_its_step_and_keeps_the_last_checkpoint(
    feature_file, tmp_path, monkeypatch
):
    from reid_jax.training.optimiser import Optimisation

    monkeypatch.setattr(Optimisation, "decay", lambda self, step: (13.5 - step) ** 0.5)
    flags = [f"--config.data.features={feature_file}", "--config.train.save_seconds=0"]
    flags += ["--config.fusion.residual=false"]
    message = refusal("run", "fsp:features", *FEATURES, *flags, "--workdir", tmp_path)
    assert "NaN at step 15" in message and "step 10 is kept" in message
    assert list(tmp_path.glob("stages/fusion-*/checkpoints/10")) and not list(
        tmp_path.glob("stages/*/done.json")
    )


def test_a_second_run_in_one_workdir_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "Another run is using" in refusal("run", "fsp", "--workdir", tmp_path)


@pytest.mark.parametrize("pattern", ["manifests/*.json", "stages/backbone-*/model.json"])
def test_a_newer_format_is_refused(workdir, people, pattern):
    (path,) = workdir.glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "format version 99" in refusal(
        "embed", people, "--model", workdir, "--out", workdir / "f.npz"
    )


def test_damaged_weights_are_refused(workdir):
    (path,) = workdir.glob("stages/backbone-*/weights.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert f"{path} is damaged" in refusal("export", workdir, "--out", workdir / "out")


def test_held_out_people_are_marked_whole(run):
    train = FeatureSet.load(Run.load(run).stages["features"])["train"]
    kept, seen = set(train.person[train.held_out]), set(train.person[~train.held_out])
    assert (len(kept), len(seen)) == (12, 18) and kept.isdisjoint(seen)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    cli("export", run, "--out", out)
    return out


@pytest.mark.parametrize("kind", ["run", "exported"])
def test_results_describe_the_model_that_made_them(kind, request, run, people, tmp_path):
    flags = ["run", "cmc", f"--config.model={request.getfixturevalue(kind)}"]
    flags += [f"--config.data.root={people}", "--workdir", tmp_path]
    for idle in (
        "backbone.steps=20",
        "fusion.width=8",
        "data.held_out=0.5",
        "train.save_seconds=1",
    ):
        assert "would have no effect" in refusal(*flags, f"--config.{idle}")
    cli(*flags, "--config.backbone.steps=60")
    meta, trained = results_of(tmp_path, "cmc")["meta"], results_of(run)["meta"]
    assert meta["config"]["backbone"]["steps"] == 60 and "held_out" not in meta["config"]["data"]
    assert meta["config"]["fusion"]["width"] == 32
    model, own = meta["models"]["backbone"], trained["models"]["backbone"]
    assert model["fingerprint"] == own["fingerprint"] == Run.load(run).features().model
    assert model["trained_with"] == own["trained_with"] and own["trained_with"]["seed"] == 0
    assert "of these test images" in refusal(*flags, "--config.data.resplit")


def test_a_cut_off_stage_file_is_named_with_its_mend(workdir):
    (path,) = workdir.glob("stages/features-*/features.npz")
    path.write_bytes(path.read_bytes()[:5000])
    flags = ["run", "cmc", *QUICK, "--workdir", workdir, "--eval_only"]
    message = refusal(*flags)
    assert "cut off" in message and f"Remove {path.parent}" in message
    shutil.rmtree(path.parent)
    cli(*flags)


def test_a_test_image_that_copies_a_training_image_is_said_in_the_results(workdir):
    features, root = Run.load(workdir).features(), workdir / "pedestrians-45"
    copy = features["gallery"].path[0]
    shutil.copy(root / features.training(held_out=False).path[0], root / copy)
    cli("run", "cmc", *QUICK, "--workdir", workdir, "--eval_only")
    assert re.match(f"1 test .* copies .*{copy}", results_of(workdir, "cmc")["meta"]["notes"][-1])


def test_a_cut_off_checkpoint_is_named_with_its_mend(tmp_path):
    folder, state = files.absolute(tmp_path), {"weights": jnp.arange(1000.0)}
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(10, state)
    for path in tmp_path.glob("10/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with Checkpoints(folder) as checkpoints, pytest.raises(UserError, match=r"(?s)/10 .*remove it"):
        checkpoints.restore(state)
