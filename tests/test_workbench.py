"""A researcher's own components, from a folder outside the package."""

import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys
from urllib.request import urlopen

import jax
import numpy as np
import optax
import pytest
from conftest import ROOT, cli, refusal, results_of
from PIL import Image
from test_docs import blocks

from reid_jax import Run, UserError, allow_import, components
from reid_jax.experiments.loading import plan
from reid_jax.workdir.source_code import source_fingerprint

PAGE = ROOT / "docs/research.md"
PROGRAM = [sys.executable, "-c", "from reid_jax.commands import main; main()"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Work in an empty folder, and forget afterwards what was imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(components, "_allowed", {})
    yield
    forget(tmp_path)


def forget(folder):
    """Be as a new process would."""
    components._allowed.clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def test_the_page_of_a_loss_a_head_and_an_augmentation(tmp_path, capsys):
    def follow(block):
        for line in block.splitlines():
            forget(tmp_path)
            cli(*shlex.split(line)[1:])

    idea, (first, second, *_) = blocks(PAGE, "python")[0], blocks(PAGE, "sh")
    assert len(idea.splitlines()) < 40
    (tmp_path / "idea.py").write_text(idea)
    follow(first)
    before = results_of(tmp_path / "runs/idea", "idea")
    assert before["meta"]["steps_trained"] == 100 and before["rows"][0]["mAP"] > 50

    (tmp_path / "idea.py").write_text("# A remark.\n" + idea)
    follow(first)
    assert results_of(tmp_path / "runs/idea", "idea")["meta"]["steps_trained"] == 0

    edit = re.search(r"say to `(.*?)`", PAGE.read_text())[1]
    idea = re.sub(r"return -\(\(1.*", edit, idea)
    (tmp_path / "idea.py").write_text(idea)
    capsys.readouterr()
    follow(second)
    after, printed = results_of(tmp_path / "runs/idea", "idea"), capsys.readouterr().out
    assert after["meta"]["steps_trained"] == 100 and after["rows"] != before["rows"]
    assert all(each["meta"]["fingerprints"]["code"] in printed for each in (before, after))
    assert re.search(r"^1 +walker_\d+ ", printed, re.MULTILINE)

    forget(tmp_path)
    people, model = "runs/idea/pedestrians-60", ["--model", "runs/idea"]
    assert "--allow-import idea" in refusal("embed", people, *model, "--out", "f.npz")
    assert "--allow-import idea" in refusal("run", "cmc", "--config.backbone.weights=runs/idea")
    assert "idea" not in sys.modules
    cli("embed", people, *model, "--out", "f.npz", "--allow-import", tmp_path / "idea.py")
    cli("export", "runs/idea", "--out", "for_jax", "--allow-import", "idea")
    cli("export", "runs/idea", "--out", "for_onnx", "--format", "onnx", "--allow-import", "idea")
    crop = [f"{people}/gate/walker_001_0.jpg"]
    expected = Run.load("for_jax").exact.in_jax().embed(crop)
    forget(tmp_path)
    np.testing.assert_allclose(Run.load("for_onnx").embed(crop), expected, atol=1e-5)

    serve = [*PROGRAM, "serve", *model, "--port", "0", "--allow-import", "idea"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            overview = json.load(urlopen(address.replace("?", "api/overview?")))
            assert len(overview["cameras"]) == 5
        finally:
            server.terminate()

    for old, new, works in [("stripes", "halves", True), ("mean((1, 2))", "max((1, 2))", False)]:
        (tmp_path / "idea.py").write_text(idea.replace(old, new))
        allow_import("idea.py")
        if works:
            np.testing.assert_allclose(Run.load("runs/idea").embed(crop), expected, atol=1e-5)
        else:
            with pytest.raises(UserError, match="has changed since it trained"):
                Run.load("runs/idea").embed(crop)


PARTS = """
import csv
import flax.linen as nn
import jax, jax.numpy as jnp, numpy as np, optax

class Trunk(nn.Module):
    cameras: int
    @nn.compact
    def __call__(self, images, camera):
        x = nn.relu(nn.Conv(24, (8, 8), 8)(images))
        return x + nn.Dense(24)(jax.nn.one_hot(camera, self.cameras))[:, None, None]

def rows(maps):
    return maps.mean(2).reshape(maps.shape[0], -1)

class Head(nn.Module):
    @nn.compact
    def __call__(self, pooled, person, classes):
        feature = nn.leaky_relu(nn.Dense(16)(pooled)) ** 3 + nn.softplus(pooled[:, :16])
        if not classes:
            return feature
        logits = nn.Dense(classes, name="classes")(feature)
        return feature, logits - 0.1 * jax.nn.one_hot(person, classes)

class Learned(nn.Module):
    @nn.compact
    def __call__(self, feature):
        return (self.param("level", nn.initializers.zeros, ()) - 1) ** 2 + 0 * feature[:, 0]

def sampler(person, seed):
    return lambda step: np.random.default_rng([seed, step]).choice(len(person), 32)

def optimiser(learning_rate):
    return optax.sgd(learning_rate, 0.9)

def halving(step, steps):
    return 0.5 ** (step / steps)

def layout(root):
    for row in csv.DictReader((root / "records.csv").open()):
        if row["camera"] != "lift":
            yield {**row, "path": root / row["path"]}
"""
CONFIG = """
recipe = "demo"
data = { layout = "parts:layout", held_out = 0 }
eval = { methods = ["single", "ways:Nearest", "adaptive+ways.Nearest"] }

[backbone]
trunk = "parts:Trunk"
pooling = "parts:rows"
head = "parts:Head"
losses = ["identity", "parts:Learned(weight=2)"]
sampler = "parts:sampler"
optimiser = "parts:optimiser"
schedule = "parts:halving"
steps = 30
"""


def test_every_other_kind_of_component(people, tmp_path, capsys):
    (folder := tmp_path / "study").mkdir()
    (folder / "parts.py").write_text(PARTS)
    (folder / "ways.py").write_text(blocks(PAGE, "python")[1])
    (folder / "own.toml").write_text(CONFIG)
    cli("run", "study/own.toml", f"--config.data.root={people}", "--workdir=run")
    single, nearest, refined = results_of(tmp_path / "run", "own")["rows"]
    assert single["mAP"] == nearest["mAP"] != refined["mAP"]

    run = Run.load("run")
    assert set(run.backbone.variables["params"]) == {"trunk", "head"}
    assert set(run.backbone.variables["params"]["head"]) == {"Dense_0"}
    query = run.features()["query"]
    assert "lift" not in query.camera and not os.path.isabs(query.path[0])
    crop, camera = [people / query.path[0]], query.camera[0]
    np.testing.assert_allclose(run.embed(crop, [camera])[0], query.features[0], atol=1e-5)
    assert np.abs(run.embed(crop)[0] - query.features[0]).max() > 1e-3
    np.testing.assert_array_equal(run.embed(crop), run.embed(crop, ["never seen"]))

    cli("gallery", "add", "site", people, "--model", "run", "--as-gallery")
    capsys.readouterr()
    asked = ["--gallery=site", "--method=ways:Nearest", f"--query-camera={camera}", "--format=csv"]
    cli("search", *crop, *asked)
    best = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert best["path"].endswith(query.path[0]) and float(best["distance"]) < 2e-3
    cli("export", "run", "--out", "exported", "--format", "onnx")
    np.testing.assert_allclose(Run.load("exported").embed(crop), run.embed(crop), atol=1e-5)


OWN = """
import helpers
from helpers import more
LEVEL, UNUSED, TABLE = 1, 2, {}
OTHER = 3
TABLE.update(a=4)
def inner(x):
    import late
    return x * LEVEL * TABLE["a"] * helpers.FACTOR * late.FACTOR
def unrelated(x):
    x.k = 1
def loss(feature):
    return inner(feature)
def get_config():
    return {"backbone": {"losses": [loss]}, "eval": {"splits": 1}}
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "matters"),
    [
        ("own", "inner(feature)", "inner(-feature)", True),
        ("own", "x * LEVEL", "x + LEVEL", True),
        ("own", "= 1, 2", "= 5, 2", True),
        ("own", "a=4", "a=5", True),
        ("own", "def get_config():", "def get_config():\n    TABLE['a'] = 6", True),
        ("helpers", "FACTOR = 1", "FACTOR = 2", True),
        ("deeper", "more = 1", "more = 2", True),
        ("late", "FACTOR = 1", "FACTOR = 2", True),
        ("own", "OTHER = 3", "OTHER = 4", False),
        ("own", "x.k = 1", "x.k = 2", False),
        ("own", '"splits": 1', '"splits": 2', False),
        ("own", "def loss", "# A remark.\n\ndef loss", False),
    ],
)
def test_a_key_follows_the_code_that_a_component_uses(tmp_path, file, old, new, matters):
    def fingerprint():
        forget(tmp_path)
        for name, text in sources.items():
            (tmp_path / f"{name}.py").write_text(text)
        return source_fingerprint(plan("own.py")[0].config.backbone)

    sources = {"own": OWN, "helpers": "from deeper import more\nFACTOR = 1"}
    sources |= {"deeper": "more = 1", "late": "FACTOR = 1"}
    before, sources[file] = fingerprint(), sources[file].replace(old, new)
    assert before and (fingerprint() != before) == matters


def test_a_key_follows_the_code_that_runs_and_a_fingerprint_the_code_that_trained(people, tmp_path):
    def written(feature):
        (tmp_path / "own.py").write_text(
            "import flax.linen as nn\n"
            "def stripes(maps): return nn.max_pool(maps.mean(2), (2,), (2,)).mean(1)\n"  # Not ONNX.
            f"def head(x, train): return nn.Dense(8)(x) if train else {feature}\n"
            "def get_config(): return {'backbone': {'head': head, 'pooling': stripes}}"
        )

    def width():
        flags = [f"--config.data.root={people}", "--config.backbone.steps=2", "--workdir=run"]
        flags += ["--config.backbone.size=32,16"]
        cli("run", "own.py:demo", *flags)
        return Run.load("run").features()["query"].features.shape[1]

    written("x")
    settings, first = plan("own.py")[0].config.backbone, width()
    before = source_fingerprint(settings)
    written("x[:, :1]")
    assert source_fingerprint(settings) == before
    assert (first, width()) == (96, 1)
    assert "own workdir" in refusal(
        "run", "own.py", "--config.backbone.weights=run", "--workdir=run"
    )


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    (tmp_path / "typed.py").write_text(
        "def double(x: Array, train: bool) -> Array: return 2 * x if train else x\n"
        "def get_config(recipe: Recipe): return {'recipe': recipe, 'backbone': {'head': double}}"
    )
    head = components.find("head", plan("typed.py", "demo")[0].config.backbone.head, {})
    assert head.takes("train") and head(3, train=True, labels=None) == 6


def test_an_allowed_module_does_not_lend_what_it_imports(tmp_path):
    (tmp_path / "mine.py").write_text("from os import mkdir")
    allow_import("mine")
    with pytest.raises(UserError, match="only imports mkdir"):
        components.find("head", "mine:mkdir(path='made')", {})
    with pytest.raises(UserError, match="--allow-import os"):
        components.find("head", "os:mkdir(path='made')", {})


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ('{"head": "arcfase"}', "Choose from: neck"),
        ('{"head": "arcface(margn=1)"}', "unexpected keyword argument 'margn'"),
        ('{"head": "arcface(0.3)"}', "by name"),
        ('{"head": "nowhere:Head"}', "Cannot import nowhere"),
        ('{"head": "bad:Absent"}', "has no Absent"),
        ('{"losses": [lambda logits: logits]}', "top level"),
        ('{"losses": "identity"}', "must be a list"),
        ('{"steps": "many"}', "backbone.steps is 'many'"),
        ('{"stepz": 1}', "Did you mean backbone.steps"),
        ('{"losses": [needy]}', "may ask for: pooled"),
        ('{"sampler": drifting}', "could not resume"),
        ('{"sampler": beyond}', "each a whole number from 0"),
        ('{"frozen": "trunk.layer9"}', "names no part"),
        ('{"part_rates": ["trunk"]}', "trunk=0.1"),
        ('{"keep_best": True, "validations": 0}', "no effect"),
        ('{"head": shifting}', "give a `name`"),
        ('{"head": unconditional}', "under `if classes:`"),
        ('{"head": "cosface", "dropout": 0.5}', "its own classifier"),
        ('{"losses": ["triplet"], "label_smoothing": 0.2}', "no identity loss"),
        ('{"margin": 1}', "not hinge"),
        ('{"schedule": "constant", "warmup": 0.3}', "warmup would have no effect"),
        ('{"steps": 5, "epochs": 2}', "takes its place"),
        ('{"keep_best": True}', "nobody is held out"),
    ],
)
def test_a_slip_is_named_before_any_training(people, tmp_path, backbone, message):
    (tmp_path / "bad.py").write_text(
        "import numpy as np, flax.linen as nn\n"
        "def shifting(x, train): return nn.Dense(4)(nn.Dense(x.shape[1])(x) if train else x)\n"
        "def unconditional(x, classes): return x, nn.Dense(classes)(x)\n"
        "def needy(labels): ...\n"
        "def drifting(): return lambda step: np.random.permutation(32)\n"
        "def beyond(person): return lambda step: [0, len(person)]\n"
        f"def get_config(): return {{'recipe': 'demo', 'backbone': {backbone}}}"
    )
    assert message in refusal("run", "bad.py", f"--config.data.root={people}")


def test_a_locked_config_takes_functions_and_a_sweep(tmp_path):
    (tmp_path / "locked.py").write_text(
        "from reid_jax.experiments.config import base_config\n"
        "def top(maps): return maps[:, 0, 0]\n"
        "def get_config():\n"
        "    config = base_config('cmc', 'bot')\n"
        "    config.backbone.pooling, config.backbone.steps, config.seeds = top, 5, [1, 2]\n"
        "    config.sweep = [{}, {'backbone.margin': 1}]\n"
        "    return config\n"
    )
    runs = plan("locked.py", "", ["--config.backbone.losses=triplet,centre(weight=1, rate=0.1)"])
    assert [(r.config.backbone.margin, r.config.seed) for r in runs] == [
        (0.3, 1), (0.3, 2), (1.0, 1), (1.0, 2)
    ]  # fmt: skip
    backbone = runs[0].config.backbone
    assert (backbone.pooling, backbone.steps, backbone.epochs) == ("locked:top", 5, 0)
    assert backbone.losses == ("triplet", "centre(weight=1, rate=0.1)")


def test_a_model_works_under_every_transformation(run, people):
    model, variables = Run.load(run).flax()
    crops = sorted(people.glob("gate/*"))[:2]
    embedder = Run.load(run).exact
    pixels = np.stack([embedder.pixels(Image.open(crop)) for crop in crops]).astype(np.float32)

    def embed(variables, pixels):
        return model.apply(variables, pixels, method="embed")

    each = jax.jit(jax.vmap(embed, (None, 0)))(variables, pixels[:, None])[:, 0]
    np.testing.assert_allclose(each, embedder.embed(crops), atol=1e-5)

    def first(variables, pixels):
        return embed(variables, pixels)[0, 0]

    gradients = jax.jit(jax.grad(first, (0, 1)))(variables, pixels)
    _, slope = jax.jit(lambda *t: jax.jvp(first, (variables, pixels), t))(*gradients)
    assert 0 < float(slope) == pytest.approx(float(optax.tree.norm(gradients)) ** 2, rel=1e-3)
