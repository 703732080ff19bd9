"""Generated pedestrians, so that the demo and the tests need no download and no real person.

They are made hard in the ways that fusion helps with: clothes come from small palettes, each
camera has a colour cast, things get in the way, and some details show from one side only.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from reid_jax import files
from reid_jax.data import images
from reid_jax.data.layouts import table
from reid_jax.data.records import Record, Records, split_by_person

Colour = tuple[int, ...]

CAMERAS = ("gate", "hall", "lift", "stairs", "yard")
SIDES = ("front", "back", "left", "right")
CLOTHES = (
    (190, 45, 50),
    (45, 85, 170),
    (55, 135, 80),
    (225, 195, 70),
    (230, 230, 225),
    (40, 40, 45),
    (130, 130, 135),
    (135, 80, 155),
)
TROUSERS = ((40, 40, 45), (55, 75, 120), (130, 130, 135), (175, 155, 115))
SKIN = ((235, 195, 165), (190, 140, 105), (120, 80, 55))
HAIR = ((30, 25, 25), (95, 60, 35), (200, 170, 100))


@dataclass(frozen=True)
class Look:
    skin: Colour
    hair: Colour
    top: Colour
    trousers: Colour
    shoes: Colour
    stripes: Colour | None
    logo: Colour | None  # Seen from the front.
    backpack: Colour | None  # Hidden from the front.
    bag: Colour | None  # Hidden from the left.
    shorts: bool
    build: float


def random_look(rng: np.random.Generator, similar_clothes: bool = False) -> Look:
    def pick(palette: tuple[Colour, ...], chance: float = 1.0) -> Any:
        colour = palette[rng.integers(len(palette))] + rng.normal(0, 7, 3)
        return tuple(colour.clip(0, 255).astype(int).tolist()) if rng.random() < chance else None

    return Look(
        skin=pick(SKIN),
        hair=pick(HAIR),
        top=pick(CLOTHES[4:5] if similar_clothes else CLOTHES),
        trousers=pick(TROUSERS[:1] if similar_clothes else TROUSERS),
        shoes=pick(CLOTHES[4:7]),
        stripes=pick(CLOTHES, 0 if similar_clothes else 0.25),
        logo=pick(CLOTHES, 0.6),
        backpack=pick(CLOTHES, 0.5),
        bag=pick(CLOTHES, 0.4),
        shorts=not similar_clothes and rng.random() < 0.3,
        build=rng.uniform(10, 14),
    )


def draw_walker(look: Look, side: str, stride: float) -> Image.Image:
    """Return a 64x128 RGBA figure. `stride` runs from -1 to 1 over a step."""
    figure = Image.new("RGBA", (64, 128))
    pen = ImageDraw.Draw(figure)
    sideways = side in ("left", "right")
    half = look.build * (0.75 if sideways else 1)
    swing = stride * (10 if sideways else 2)
    for sign in (-1, 1):
        hip = 32 + sign * (2 if sideways else 6)
        foot = hip + sign * swing
        pen.line([(hip, 66), (foot, 116)], look.skin, 7)
        hem = ((hip + foot) / 2, 90) if look.shorts else (foot, 115)
        pen.line([(hip, 64), hem], look.trousers, 11)
        pen.rounded_rectangle([foot - 5, 115, foot + 6, 122], 3, look.shoes)
        shoulder = 32 + sign * (half - 1 if sideways else half + 2)
        pen.line([(shoulder, 30), (shoulder - sign * swing / 2, 66)], look.skin, 5)
        pen.line([(shoulder, 28), (shoulder - sign * swing / 4, 46)], look.top, 7)
    pen.rounded_rectangle([32 - half, 25, 32 + half, 68], 5, look.top)
    for y in range(34, 64, 9) if look.stripes else ():
        pen.line([(32 - half, y), (32 + half, y)], look.stripes, 3)
    pen.ellipse([24, 4, 40, 24], look.hair)
    if side != "back":
        pen.ellipse([29 if sideways else 26, 10, 41 if sideways else 38, 26], look.skin)
    if look.logo and side == "front":
        pen.ellipse([25, 36, 39, 50], look.logo)
    if look.backpack and side != "front":
        box = [23 - half, 30, 34 - half, 58] if sideways else [23, 30, 41, 58]
        pen.rounded_rectangle(box, 4, look.backpack)
    if look.bag and side != "left":
        x = {"front": 28 - half, "back": 36 + half, "right": 34}[side]
        pen.rounded_rectangle([x - 6, 62, x + 6, 80], 2, look.bag)
    return figure.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if side == "left" else figure


def photograph(look: Look, side: str, cast: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Return a detector's crop of the person, through a camera with this colour cast."""
    patches = (rng.normal(135, 22, (4, 2, 1)) + rng.normal(0, 8, (4, 2, 3))).clip(0, 255)
    scene = Image.fromarray(patches.astype(np.uint8)).resize((64, 128), Image.Resampling.BICUBIC)
    scale = rng.uniform(0.85, 1.05)
    figure = draw_walker(look, side, rng.uniform(-1, 1)).resize((int(64 * scale), int(128 * scale)))
    corner = np.array([32, 64]) * (1 - scale) + rng.normal(0, 2.5, 2)
    scene.paste(figure, (int(corner[0]), int(corner[1])), figure)
    if rng.random() < 0.35:
        x, y = rng.uniform(-30, 40), rng.uniform(20, 100)
        colour = tuple(rng.integers(40, 200, 3).tolist())
        ImageDraw.Draw(scene).rounded_rectangle([x, y, x + 50, y + 45], 4, colour)
    lit = np.asarray(scene.filter(ImageFilter.BoxBlur(0.6))) * (cast * rng.uniform(0.8, 1.15))
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8))


def generate(folder: files.Path, people: int, seed: int = 0, similar_clothes: bool = False) -> None:
    """Write a CSV data set. A third of its people are for testing."""
    rng = np.random.default_rng(seed)
    casts = rng.uniform(0.78, 1.18, (len(CAMERAS), 3))
    rows = []
    for number in range(people):
        look, person = random_look(rng, similar_clothes), f"walker_{number:03}"
        # People pass the cameras in turn, one way or the other, about 40 seconds apart.
        gaps = rng.choice([-1, 1]) * rng.lognormal(3.7, 0.4, len(CAMERAS))
        for camera, cast, time in zip(CAMERAS, casts, rng.uniform(400, 3600) + gaps.cumsum()):
            side = SIDES[rng.integers(len(SIDES))]
            for shot in range(3 if rng.random() < 0.9 else 0):
                path = f"{camera}/{person}_{shot}.jpg"
                files.write(folder / path, images.encode(photograph(look, side, cast, rng)))
                rows.append(Record(path, person, camera, time=round(time + shot, 1)))
    records = split_by_person(Records.of(rows), seed, test_people=people // 3)
    table.write(folder / table.DEFAULT_NAME, records)
