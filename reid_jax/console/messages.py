"""What the page sends."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from reid_jax import times

LARGEST = 2**31
Text = Annotated[str, Field(max_length=1000)]
Count = Annotated[int, Field(ge=1, lt=LARGEST)]


class Place(BaseModel):
    """Which list is on the screen, and which page of it. The page's address holds the same."""

    camera: Text | None = None  # With none, a search opens the next that is not settled.
    everywhere: bool = False  # All cameras, in one list.
    page: Count = 1
    after: Text = ""
    before: Text = ""

    def window(self) -> tuple[float, float]:
        return (
            times.elapsed(self.after, "From") if self.after else -math.inf,
            times.elapsed(self.before, "Until") if self.before else math.inf,
        )

    def paged(self, count: int, size: int) -> tuple[Place, int]:
        """Return the place within a list of that length, and the number of pages."""
        pages = max(1, -(-count // size))
        return self.model_copy(update={"page": min(self.page, pages)}), pages


class Signed(BaseModel):
    operator: Text = ""
    key: Text | None = None  # A request that is sent again has the same, and so takes effect once.


class Start(Signed):
    id: Text  # Of one of the picker's crops.


class Action(Signed):
    kind: Literal[
        "confirm", "reject", "absent", "undo", "method", "name", "take", "look", "active", "pause"
    ]
    revision: Text | None = None  # That of the search as the operator saw it.
    place: Place = Place()
    id: Text | None = None  # Of the crop.
    rank: Count | None = None
    method: Text = ""
    name: Text = ""
