"""A fingerprint of the code behind a user's components, so that editing one trains again.

It covers a component's own definition, all that this refers to in its file, and the whole of every
module of the user's that it imports. Comments and layout do not count. The code is taken as text,
since a dump of its tree changes with Python's version.
"""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from reid_jax import components, files
from reid_jax.settings import components_in, dotted

LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_read: dict[Any, list[str]] = {}


def source_fingerprint(settings: Any) -> str:
    """Return nothing if the settings name built-in components alone."""
    texts = components_in(type(settings), dotted(settings))
    names = (name for text in texts for name in components.imports_in(text))
    code = [_as_imported(name) for name in names if name.module.partition(".")[0] != "reid_jax"]
    return files.digest(code) if code else ""


def _as_imported(name: components.Name) -> list[str]:
    """Read the code once, since the file may be edited while the old code still runs."""
    component = components.imported(name)
    if component not in _read:
        _read[component] = _code(name)
    return _read[component]


def _code(name: components.Name) -> list[str]:
    module = components.module_of(name)
    own = _needed(_statements(str(module.__file__)), name.attribute)
    code, seen = list(map(ast.unparse, own)), {name.module}
    pending = list(_imports(own, module.__package__))
    while pending:
        other = sys.modules.get(each := pending.pop()) or _not_yet_imported(each)
        if each not in seen and _is_users(other, name.module):
            seen.add(each)
            statements = _statements(str(other.__file__))
            code += map(ast.unparse, statements)
            pending += _imports(statements, other.__package__)
    return code


def _statements(path: str) -> list[ast.stmt]:
    return ast.parse(files.read(path)).body


def _needed(statements: list[ast.stmt], start: str) -> list[ast.stmt]:
    """Return the statements that could change what a name means."""
    names = {start, "*"}
    while True:
        needed = [each for each in statements if names.intersection(_affected(each))]
        reached = names.union(*map(_mentioned, needed))
        if reached == names:
            return needed
        names = reached


def _mentioned(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _affected(statement: ast.stmt) -> Iterator[str]:
    """Yield the module's names that a statement may bind or alter."""
    is_definition = isinstance(statement, DEFINITIONS)
    local = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from _mentioned(node.value) - local
        elif is_definition and node is not statement:
            continue  # Its other names are local.
        elif isinstance(node, DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Expr):  # Such as TABLE.update(...)
            yield from _mentioned(node)


def _imports(statements: list[ast.stmt], package: str | None) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{each.name}" for each in node.names))


def _not_yet_imported(name: str) -> Any:
    """Return an empty stand-in for a module that only a function's body imports."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:  # `from module import function` names no module.
        return None
    return spec and importlib.util.module_from_spec(spec)


def _is_users(module: Any, component_module: str) -> bool:
    path = getattr(module, "__file__", None) or ""
    package = getattr(module, "__name__", "").partition(".")[0]
    if not (path.endswith(".py") and os.path.isfile(path)) or package == "reid_jax":
        return False
    return package == component_module.partition(".")[0] or not path.startswith(LIBRARIES)
