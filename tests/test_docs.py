"""The manual's examples run, its commands parse, and its links lead somewhere."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess

import pytest
from conftest import ROOT, cli
from consoles import TOKEN, listening

from reid_jax import commands, main
from reid_jax.console.service import ConsoleService
from reid_jax.retrieval.site import open_site

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_python_examples_run(run, people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/demo")
    for name, crop in zip(("a.jpg", "b.jpg"), sorted(people.glob("gate/*"))):
        shutil.copy(crop, name)
    for camera in ("gate", "hall"):
        shutil.copytree(people / camera, f"crops/{camera}")
    cli("export", "runs/demo", "--out", "exported")
    examples = [code for page in PAGES for code in blocks(page, "python") if "torch\n" not in code]
    assert len(examples) > 5
    for code in examples:
        exec(code, {})


@pytest.mark.skipif(not shutil.which("curl"), reason="The examples use curl.")
def test_the_http_examples_run(run, people, tmp_path):
    for name, crop in zip(("a.jpg", "b.jpg"), sorted(people.glob("gate/*"))):
        shutil.copy(crop, tmp_path / name)
    with listening(ConsoleService(open_site(run, None), str(tmp_path / "log"))) as address:
        script = blocks(ROOT / "docs/http-api.md", "sh")[1]
        script = script.replace("http://127.0.0.1:8000/", address).replace("\napi ", "\necho; api ")
        env = os.environ | {"REID_JAX_TOKEN": TOKEN}
        replies = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=env)
    health, embedded, found = map(json.loads, replies.strip().splitlines())
    assert (health["status"], len(embedded["features"]), len(found["hits"])) == ("ok", 2, 5)


def test_the_page_of_settings_is_up_to_date():
    settings = runpy.run_path(ROOT / "docs/settings.py")
    assert settings["page"]() == settings["PAGE"].read_text(), "Run python docs/settings.py"


def test_the_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    for verb in set(commands.VERBS) - {commands.run}:
        monkeypatch.setattr(verb, "execute", lambda args: None)
    lines = [
        shlex.split(line, comments=True)
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", " ").splitlines()
    ]
    ours = [words for words in lines if words[:1] == ["reid-jax"] or "reid_jax.main" in words]
    assert len(ours) > 20
    for words in ours:
        if {"idea.py", "--allow-import", "--config.backbone.weights=model.pth.tar-60"} & set(words):
            continue  # They need files of the reader's. test_workbench.py runs the first two.
        if words[0] != "reid-jax":
            main.main([*words[3:], "--show_config"])
        else:
            cli(*words[1:], *["--show_config"] * (words[1] == "run"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
