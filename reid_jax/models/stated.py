"""What a user states of another tool's model: `net.onnx.json` beside `net.onnx`."""

import json
from collections.abc import Mapping
from typing import Any

from reid_jax import files
from reid_jax.errors import UserError, listed


def stated_beside(model: files.PathLike, examples: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings stated, if any. `examples` has a value of the right kind for each."""
    path = files.absolute(f"{model}.json")
    if not path.exists():
        return {}
    try:
        stated = dict(json.loads(files.read(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Correct it.") from error
    if unknown := [name for name in stated if name not in examples]:
        raise UserError(
            f"{path} has no use for {listed(unknown)}. It takes: {', '.join(examples)}."
        )
    for name, value in stated.items():
        if not _is_like(value, examples[name]):
            example = json.dumps(examples[name])
            raise UserError(f"{path} gives {name} as {json.dumps(value)}. Write it like {example}.")
    return {name: tuple(v) if isinstance(v, list) else v for name, v in stated.items()}


def _is_like(value: Any, example: Any) -> bool:
    if isinstance(example, tuple):
        fits = isinstance(value, list) and len(value) == len(example)
        return fits and all(map(_is_like, value, example))
    return type(value) is type(example) or (type(value), type(example)) == (int, float)
