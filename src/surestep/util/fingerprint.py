"""Telling whether a user's code is the same as before, without storing that code."""

import ast
import hashlib
import importlib.util
import inspect
import re
import site
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_INCIDENTAL_NAMES = "seed", "env_index", "render_mode"  # these may differ between repeats
_LONGEST_ARGUMENTS = 40  # a report shows an identity


def code_digests(objects: Iterable[Any]) -> dict[str, str]:
    """Return a digest of the code of some classes and functions, for each of the user's files.

    It covers what they use by name, also from other files. Comments, docstrings, layout, the
    rest of a script and installed packages do not count.
    """
    files = ((_source_file(each), each) for each in objects)
    starts = [(path, each.__qualname__.partition(".")[0]) for path, each in files if path]
    digests: dict[str, str] = {}
    for path, reached in sorted(_reached_from(starts).items()):
        if used := [x for x in _statements(path) if x in reached]:
            text = "\n".join(ast.unparse(x) for x in used if not _is_import(x))
            digests[path.name] = _digest(digests.get(path.name, "") + text)
    return digests


def identity_of(thing: Any, depth: int = 10) -> str:
    """Return text that is equal for one class or function, however it was named or passed.

    That is its name as the command takes it. A nameless function's text covers its code and the
    values that it captures. An object's covers the attributes named by its constructor.
    """
    if isinstance(thing, str) and re.fullmatch(r"[\w.]+:[\w.]+", thing):
        module, _, name = thing.partition(":")
        with suppress(Exception):  # its package's own code runs
            origin = getattr(importlib.util.find_spec(module), "origin", None)
            return f"{_users_file([origin]) or module}:{name}"
    if thing is None or isinstance(thing, str | bytes | int | float | Path):
        return str(thing)
    if not depth:
        return ""
    inner = partial(identity_of, depth=depth - 1)
    if isinstance(thing, dict):
        kept = (key for key in thing if str(key).strip("_").lower() not in _INCIDENTAL_NAMES)
        return ", ".join(f"{key}={inner(thing[key])}" for key in sorted(kept, key=str))
    if isinstance(thing, list | tuple):
        return ", ".join(map(inner, thing))
    if isinstance(thing, partial):
        return f"{inner(thing.func)}({inner(thing.args)}{inner(thing.keywords)})"
    if isinstance(thing, CodeType):
        return f"{thing.co_code.hex()}{thing.co_names}{inner(thing.co_consts)}"
    if isinstance(thing, type | FunctionType):
        name = f"{_source_file(thing) or thing.__module__}:{thing.__qualname__}"
        parts = _what_tells_apart(thing) if isinstance(thing, FunctionType) else ()
        return f"{name} {_digest(''.join(map(inner, parts)))}" if parts else name
    if hasattr(thing, "tobytes"):
        return _digest(thing.tobytes().hex())
    with suppress(TypeError, ValueError):
        arguments = inner(_attributes(thing, inspect.signature(type(thing)).parameters))
        shown = arguments if len(arguments) <= _LONGEST_ARGUMENTS else _digest(arguments)
        return f"{inner(type(thing))}({shown})"
    return inner(type(thing))


def _what_tells_apart(function: FunctionType) -> tuple[Any, ...]:
    """Return the code and values that a function's name does not stand for, if there are any."""
    try:
        seen = inspect.getclosurevars(function)
    except ValueError:  # a variable that it captures is not set yet
        return ()
    captured, code = {**seen.globals, **seen.nonlocals}, function.__code__
    values = {
        name: (value, _attributes(value, code.co_names))  # such as args.gravity
        for name, value in captured.items()
        if not isinstance(value, type | FunctionType | ModuleType)
    }
    if "<" in function.__qualname__:
        return code, function.__defaults__, captured, values
    # A script may change its own variables between two runs.
    return (values,) if values and function.__module__ == "__main__" else ()


def _attributes(thing: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return an object's attributes of these names, which may begin with an underscore there."""
    own = getattr(thing, "__dict__", {})
    return {key: own[key] for name in names for key in (name, f"_{name}") if key in own}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _source_file(thing: Any) -> Path | None:
    """Return the user's file that defines a class or a function, if there is one."""
    # A class that was pickled by value has lost its module, but its methods know their file.
    members = vars(thing).values() if isinstance(thing, type) else [thing]
    files = [x.__code__.co_filename for x in members if isinstance(x, FunctionType)]
    module = sys.modules.get(getattr(thing, "__module__", ""))
    has_name = isinstance(thing, type | FunctionType)
    return _users_file([getattr(module, "__file__", None), *files]) if has_name else None


def _users_file(names: Iterable[str | None]) -> Path | None:
    for path in (Path(str(name)).resolve() for name in names if str(name).endswith(".py")):
        if path.is_file() and not any(map(path.is_relative_to, _installed_folders())):
            return path
    return None


@cache
def _installed_folders() -> list[Path]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return [Path(str(folder)).resolve() for folder in (*folders, Path(__file__).parent.parent)]


def _statements(path: Path) -> list[ast.stmt]:
    try:
        return _parsed(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []


@cache
def _parsed(source: bytes) -> list[ast.stmt]:
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return [x for x in module.body if not _is_script(x)]


def _is_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)


def _is_import(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


@cache
def _bound_by(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level statement defines or changes, and "*", for any name."""
    if isinstance(statement, _DEFINITIONS):
        return {"*", statement.name}
    names = {"*"}
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store) or _changes_a_container(node):
            while isinstance(node, ast.Attribute | ast.Subscript):  # as in PARAMS["gain"] = 2
                node = node.value
            names |= {node.id} if isinstance(node, ast.Name) else set()
    return names


def _changes_a_container(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in ("update", "append", "extend")


@cache
def _globals_in(statement: ast.stmt) -> frozenset[str]:
    """Return the top-level names that a statement uses, without its functions' own variables."""
    names: set[str] = set()
    scopes = [symtable.symtable(ast.unparse(statement), "", "exec")]
    for scope in scopes:
        names |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
        scopes += scope.get_children()
    return frozenset(names)


def _reached_from(starts: list[tuple[Path, str]]) -> dict[Path, set[ast.stmt]]:
    """Return the statements of each file that define these names, or any name that those use."""
    statements_of = cache(_statements)
    reached: dict[Path, set[ast.stmt]] = {}
    waiting, seen = list(starts), set(starts)
    while waiting:
        path, name = waiting.pop()
        own = reached.setdefault(path, set())
        for statement in (x for x in statements_of(path) if name in _bound_by(x) and x not in own):
            own.add(statement)
            used = {(path, each) for each in _globals_in(statement)}
            used |= {x for node in ast.walk(statement) for x in _imported_by(node, path)}
            waiting += used - seen
            seen |= used
    return reached


def _imported_by(node: ast.AST, path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the user's files that an import reads, each with the name that it takes or with "*"."""
    wanted = [(alias.name, "*") for alias in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom):
        package = f"{node.module}." if node.module else ""
        wanted = [(node.module or "", alias.name) for alias in node.names]
        wanted += [(package + alias.name, "*") for alias in node.names]
    folder = path.parents[max(getattr(node, "level", 0), 1) - 1]
    for module, name in wanted:
        beside = f"{folder / module.replace('.', '/')}.py"
        if found := _users_file([beside, getattr(sys.modules.get(module), "__file__", None)]):
            yield found, name
