"""A layout of the user's: a function that lists a root's crops, with the columns of a CSV."""

import os
from collections.abc import Mapping
from typing import Any

from reid_jax import files
from reid_jax.components import Part
from reid_jax.data.dataset import Dataset
from reid_jax.data.layouts import table
from reid_jax.errors import UserError


def read(layout: Part, root: files.Path) -> Dataset | None:
    listed = layout(root)
    if listed is None or isinstance(listed, Dataset):
        return listed
    folder = root if root.is_dir() else root.parent
    rows = ((number, _cells(layout, row, folder)) for number, row in enumerate(listed, 1))
    return table.of_rows(rows, layout.label, folder, layout.name)


def _cells(layout: Part, row: Any, folder: files.Path) -> dict[str, str]:
    if not (isinstance(row, Mapping) and {"path", "camera"} <= set(row)):
        raise UserError(
            f"{layout.label} gave {row!r}. Give a dictionary for each crop, with its path, person "
            "and camera."
        )
    cells = {name: "" if value is None else str(value) for name, value in row.items()}
    # Relative to the root, so that the data can be moved.
    return cells | {"path": cells["path"].removeprefix(os.path.join(folder, ""))}
