"""A manifest names one run's stages and keeps its results."""

import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from reid_jax import files
from reid_jax.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    stages: dict[str, files.Path]  # By role, such as backbone, features or gru.
    results: dict[str, Any]

    def save(self, workdir: files.Path, name: str) -> None:
        now = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S-%f")
        # Relative where they can be, so that a workdir can be moved or copied.
        stages = {
            role: os.fspath(path).removeprefix(f"{os.fspath(workdir)}/")
            for role, path in self.stages.items()
        }
        content = {"format_version": FORMAT_VERSION, "stages": stages, "results": self.results}
        files.write_json(workdir / "manifests" / f"{now}-{name}.json", content)

    @classmethod
    def newest_first(cls, workdir: files.Path) -> Iterator[Self]:
        return map(cls.load, sorted(_manifests(workdir), reverse=True))

    @classmethod
    def load(cls, run: files.PathLike) -> Self:
        """Read a manifest, or the latest one of a workdir."""
        path = files.absolute(run)
        if path.suffix != ".json":
            path = max(_manifests(path), default=path)
        if not path.exists() or path.is_dir():
            raise UserError(f"{run} holds no finished run. Give a run's workdir or its manifest.")
        content = files.read_json(path, FORMAT_VERSION)
        if "stages" not in content:
            raise UserError(f"{run} is not a manifest. Give a run's workdir or its manifest.")
        stages = {
            role: files.absolute(stage) if _is_whole(stage) else path.parent.parent / stage
            for role, stage in content["stages"].items()
        }
        return cls(stages, content["results"])


def _manifests(workdir: files.Path) -> Iterator[files.Path]:
    return (workdir / "manifests").glob("[0-9]*.json")


def _is_whole(path: str) -> bool:
    return files.is_remote(path) or os.path.isabs(path)
