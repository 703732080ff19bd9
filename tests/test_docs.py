"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil

import pytest
from conftest import ROOT, cli

from reid_jax import commands, main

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
