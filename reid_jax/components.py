"""Components: the parts that a config names, such as `arcface(margin=0.3)` or `my_parts:focal`.

A name is a short one from a table, or an import path. Only modules that the user has allowed are
imported, so a stored model cannot run code of its own choosing.
"""

import annotationlib
import ast
import functools
import importlib
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from reid_jax.errors import UserError

type Component = Annotated[str, "component"]

_SPELLING = re.compile(r"\s*(?:([\w.-]+)[.:])?(\w+)\s*(\(.*\))?\s*", re.DOTALL)
_allowed: dict[str, types.ModuleType] = {}


class Name(NamedTuple):
    module: str  # Empty for a short name.
    attribute: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Part:
    """A component, found. Of what it is offered, it gets whatever its signature names."""

    label: str  # For messages.
    name: str
    target: Callable[..., Any]
    arguments: dict[str, Any]

    def __call__(self, *inputs: Any, **offered: Any) -> Any:
        signature = signature_of(self.target)
        taken = {k: v for k, v in offered.items() if k in signature.parameters} | self.arguments
        try:
            signature.bind(*inputs, **taken)
        except TypeError as error:
            raise UserError(
                f"{self.label} cannot be called: {error}. Besides its own arguments, it may ask "
                f"for: {', '.join(offered) or 'nothing'}."
            ) from None
        return self.target(*inputs, **taken)

    def made(self, **offered: Any) -> Part:
        """Call a class or a factory, and return its product as a part in turn."""
        return Part(self.label, self.name, self(**offered), {})

    @property
    def is_class(self) -> bool:
        return isinstance(_unwrapped(self.target), type)

    def takes(self, name: str) -> bool:
        calls = [self.target, *[_unwrapped(self.target).__call__] * self.is_class]
        return any(name in signature_of(call).parameters for call in calls)


def signature_of(target: Callable[..., Any]) -> inspect.Signature:
    """A user's annotations may name what only a type checker imports."""
    return inspect.signature(target, annotation_format=annotationlib.Format.FORWARDREF)


def parse(text: str) -> Name:
    try:
        module, attribute, brackets = _SPELLING.fullmatch(text).groups("")  # type: ignore[union-attr]
        call: Any = ast.parse(f"_{brackets or '()'}", mode="eval").body
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        if not (call.args or None in arguments) and isinstance(call.func, ast.Name):
            return Name(module, attribute, arguments)
    except AttributeError, SyntaxError, ValueError:
        pass
    raise UserError(
        f"{text!r} names no component. Write NAME or MODULE:NAME, with any arguments by name and "
        "as plain values, as in my_parts:focal(gamma=2)."
    )


def find(what: str, text: str, table: Mapping[str, Any], reserved: tuple[str, ...] = ()) -> Part:
    """Return the part that a setting names. Arguments in `reserved` are not the part's own."""
    name = parse(text)
    if not name.module and name.attribute not in table:
        raise UserError(
            f"Unknown {what} {name.attribute!r}. Choose from: {', '.join(table)}; or name your "
            "own as MODULE:NAME."
        )
    target = imported(name) if name.module else table[name.attribute]
    arguments = {key: value for key, value in name.arguments.items() if key not in reserved}
    try:
        signature_of(target).bind_partial(**arguments)
    except TypeError as error:
        raise UserError(f"{what} is {text}: {error}. Correct it.") from None
    return Part(f"{what} {text}", name.attribute, target, arguments)


def imported(name: Name) -> Any:
    if name.module not in _allowed:
        raise UserError(
            f"This needs {name.attribute} from the module {name.module}, and importing that runs "
            f"its code. If you trust it, add --allow-import {name.module}, or give its .py file "
            "there. From Python, call reid_jax.allow_import."
        )
    module = _allowed[name.module]
    if not hasattr(module, name.attribute):
        raise UserError(f"{module.__file__} has no {name.attribute}. Correct the name.")
    found = getattr(module, name.attribute)
    if not callable(found):
        raise UserError(f"{name.attribute} in {module.__file__} is not a function or a class.")
    # Or allowing a module would allow all that it imports, such as `system` from `os`.
    home, homes = getattr(_unwrapped(found), "__module__", None) or "", [name.module]
    homes += ["reid_jax", "flax", "optax"] if isinstance(found, functools.partial) else []
    if home.partition(".")[0] not in (each.partition(".")[0] for each in homes):
        raise UserError(f"{name.module} only imports {name.attribute}. Name it from {home}.")
    return found


def allow_import(source: str | os.PathLike) -> types.ModuleType:
    """Import a module, by its name or its .py file, and let components be taken from it."""
    source = os.fspath(source)
    if source.endswith(".py"):
        return _run_file(source)
    if source not in _allowed:
        search_beside(source)  # In the working folder.
        try:
            _allowed[source] = importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise UserError(
                f"Cannot import {source}: {error}. Run from its folder, or install it."
            ) from error
    return _allowed[source]


def search_beside(file: str) -> None:
    """Let imports find a file's neighbours, though never in place of an installed module."""
    if (folder := os.path.dirname(os.path.abspath(file))) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def imports_in(text: str) -> list[Name]:
    """Return what a component's name would import. A method's may join two by `+`."""
    names = map(parse, filter(None, text.partition("(")[0].split("+")))
    return [name for name in names if name.module]


def allow_named(text: str) -> None:
    """Allow what a component needs that the user has named themselves."""
    for name in imports_in(text):
        allow_import(name.module)


def spelled(value: Callable[..., Any]) -> str:
    """Return the name of a function or a class, or of a `functools.partial` of one."""
    target, arguments = _unwrapped(value), getattr(value, "keywords", {})
    name = getattr(target, "__qualname__", "<instance>")
    if getattr(value, "args", ()) or not name.isidentifier():
        raise UserError(
            f"{value!r} cannot be found again by its name. Give a function or a class from the top "
            "level of a module, with any arguments by name in functools.partial."
        )
    listed = ", ".join(f"{key}={each!r}" for key, each in arguments.items())
    return f"{target.__module__}:{name}" + (f"({listed})" if listed else "")


def module_of(name: Name) -> types.ModuleType:
    imported(name)
    return _allowed[name.module]


def _run_file(path: str) -> types.ModuleType:
    """Run a file as the module of its name, with its neighbours importable, as a script's are."""
    if not os.path.isfile(path):
        raise UserError(f"{path} does not exist. Correct the path.")
    module = types.ModuleType(name := os.path.basename(path).removesuffix(".py"))
    module.__file__ = path = os.path.abspath(path)
    search_beside(path)
    if sys.modules.get(name) is _allowed.get(name):  # A file called random.py displaces nothing.
        sys.modules[name] = module
    _allowed[name] = module
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), vars(module))
    return module


def _unwrapped(target: Any) -> Any:
    return target.func if isinstance(target, functools.partial) else target
