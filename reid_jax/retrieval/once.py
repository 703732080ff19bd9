"""Makes each costly thing once, however many threads ask for it."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
# Loads arrays by name, or makes and stores them, so that later processes have them too.
Keep = Callable[[str, Callable[[], Arrays]], Arrays]


class Once:
    def __init__(self, keep: Keep | None = None) -> None:
        self.keep = keep
        self._made: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """A caller waits only for what it needs itself."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def kept(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        return self(name, lambda: self.keep(name, make) if self.keep else make())
