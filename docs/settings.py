"""Makes settings.md from the settings' classes and comments: python docs/settings.py"""

import ast
import dataclasses
import inspect
import itertools
from pathlib import Path

from reid_jax.data.augment import Augmentation
from reid_jax.data.layouts import LAYOUTS
from reid_jax.data.samplers import SAMPLERS
from reid_jax.data.transforms import TRANSFORMS
from reid_jax.experiments.config import SECTIONS, Config
from reid_jax.models.heads import HEADS
from reid_jax.models.poolings import POOLINGS
from reid_jax.models.trunks import TRUNKS
from reid_jax.settings import hints, is_section, shown
from reid_jax.training.objective import LOSSES
from reid_jax.training.optimiser import Optimisation
from reid_jax.training.schedules import SCHEDULES

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Every setting

`python docs/settings.py` makes this page from the code. A recipe in
[configs/recipes](../configs/recipes) changes some of these defaults, and `--show_config` prints a
run's own values. As a flag, a setting is `--config.SECTION.NAME=VALUE`, with commas in a list.
"""
GIVEN = ("parent", "name", "replicas")  # By Flax or by the run, and not by a config.
SHARED = {Optimisation: "Any training", Augmentation: "Any `augment`"}
COMPONENTS = {
    "trunk": TRUNKS,
    "pooling": POOLINGS,
    "head": HEADS,
    "losses": LOSSES,
    "sampler": SAMPLERS,
    "augment.transforms": TRANSFORMS,
    "schedule": SCHEDULES,
    "data.layout": LAYOUTS,
}


def comments(kind):
    """Yield each field of a class's own, with the comment above or beside it."""
    lines = inspect.getsource(kind).splitlines()
    for node in ast.parse("\n".join(lines)).body[0].body:
        if isinstance(node, ast.AnnAssign):
            before = reversed(lines[: node.lineno - 1])
            above = list(itertools.takewhile(lambda line: line.strip().startswith("#"), before))
            beside = lines[node.end_lineno - 1][node.end_col_offset :]
            yield node.target.id, " ".join(s.strip(" #") for s in [*above[::-1], beside]).strip()


def table(kind):
    own = [each for each in kind.__mro__[::-1] if each is kind or each not in SHARED]
    texts = dict(pair for each in own if dataclasses.is_dataclass(each) for pair in comments(each))
    yield "| setting | default | |\n|---|---|---|"
    for name, text in texts.items():
        if not is_section(hints(kind)[name]):
            inherited = dict(comments(Optimisation)).get(name) if name in vars(Optimisation) else ""
            assert text or inherited, f"{kind.__name__}.{name} needs a comment"
            default = shown(getattr(kind(), name)).replace("|", "\\|")
            yield f"| `{name}` | {default and f'`{default}`'} | {text or inherited} |"


def with_arguments(name, component):
    parameters = inspect.signature(component).parameters.values()
    own = [p for p in parameters if p.default is not p.empty and p.name not in GIVEN]
    listed = ", ".join(f"{each.name}={each.default!r}" for each in own)
    return f"`{name}({listed})`" if listed else f"`{name}`"


def lines():
    yield from (INTRODUCTION, *table(Config))
    for section, kind in hints(Config).items():
        if is_section(kind):
            yield f"\n## `{section}`\n"
            notes = [f"For `{name}`." for name, own in SECTIONS.items() if section in own]
            notes += ["It has the settings of [any training](#any-training) too."] * issubclass(
                kind, Optimisation
            )
            notes += ["It has an [`augment`](#any-augment)."] * ("augment" in hints(kind))
            yield from [" ".join(notes) + "\n"] * bool(notes)
            yield from table(kind)
    for kind, title in SHARED.items():
        yield from (f"\n## {title}\n", *table(kind))
    yield "\n## Built-in components\n\nAn optimiser is any of optax's, by its name.\n"
    yield "| setting | names, with their arguments' defaults |\n|---|---|"
    for setting, known in COMPONENTS.items():
        names = (f"`{n}`" if known is TRUNKS else with_arguments(n, c) for n, c in known.items())
        yield f"| `{setting}` | {', '.join(names)} |"


def page():
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
