"""Recipes: the word after the colon in `reid-jax run fsp:small`. Each is a file of settings."""

import tomllib
from pathlib import Path

from reid_jax import files
from reid_jax.errors import UserError, check_choice
from reid_jax.settings import Values, dotted

# Installed, the configs lie within the package. In a checkout they lie beside it.
_PACKAGE = Path(__file__).parents[1]
FOLDER = next(
    filter(Path.exists, (each / "configs/recipes" for each in (_PACKAGE, _PACKAGE.parent)))
)


def read_toml(path: files.PathLike) -> Values:
    try:
        return tomllib.loads(files.read(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}. Correct it.") from error


def _read_all(folder: Path) -> dict[str, Values]:
    return {path.stem: read_toml(path) for path in sorted(folder.glob("*.toml"))}


RECIPES = _read_all(FOLDER)
SIAMESE_RECIPES = {"base": RECIPES["base"], **_read_all(FOLDER / "siamese")}


def recipe_values(experiment: str, recipe: str) -> Values:
    """Return a recipe's settings by dotted name, with those of any recipe that it builds on."""
    recipes = SIAMESE_RECIPES if experiment == "hierarchical" else RECIPES
    check_choice("recipe", recipe or "demo", recipes)
    own = recipes[recipe or "demo"]
    inherited = RECIPES[own.get("recipe", "base")]
    values = dotted(inherited) | dotted(own) | {"experiment": experiment, "recipe": recipe}
    # The studies test the fusion paper's claims, which are about its own GRU.
    return values | {"fusion.residual": False} if experiment == "studies" else values
