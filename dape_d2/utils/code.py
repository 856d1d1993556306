"""A hash of the code that some work can run, so that an edit to it makes only that work stale.

It follows names from definition to definition through the source, and imports none of it.
Comments, docstrings and layout do not count. Neither do installed libraries.
"""

import ast
import functools
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from .files import hash_values

# In place of a name: all that a module defines, or only what importing it does.
EVERYTHING, EFFECTS = "*", ""
# Any other decorator may hook its function into other code. A config names what these register.
INERT = re.compile(r"dataclass|cache|no_grad|contextmanager|(META_ARCH|BACKBONE)_REGISTRY\.")
# With these, a module can reach what it does not name.
DYNAMIC = {"globals", "eval", "exec", "__init_subclass__", "__subclasses__"}
NEVER_RUN = "__name__ == '__main__'"


class Symbol(NamedTuple):
    """A top-level name of a module."""

    module: str
    name: str

    @classmethod
    def of(cls, definition: Any) -> "Symbol":
        definition = definition.func if isinstance(definition, functools.partial) else definition
        return cls(definition.__module__, definition.__qualname__.partition(".")[0])


@dataclass(frozen=True)
class Code:
    """
    Attributes:
        roots: where the work starts.
        packages: those that count even where they are installed as libraries.
        without: methods that it never calls, as "name" in any class or as "Class.name".
    """

    roots: frozenset[Symbol]
    packages: frozenset[str] = frozenset({"dape_d2", "fewshot"})
    without: frozenset[str] = frozenset()

    def digest(self) -> str:
        texts, seen, waiting = set(), set(), list(self.roots)
        while waiting:
            if (symbol := waiting.pop()) in seen or not (spec := self._spec(symbol.module)):
                continue
            seen.add(symbol)
            waiting += [Symbol(name, EFFECTS) for name in (spec.name, spec.parent) if name]
            statements = _statements(_Loaded(id(spec), spec), self.without)
            names = statements if symbol.name == EVERYTHING else [symbol.name]
            for statement in (s for name in names for s in statements.get(name, ())):
                texts.add((symbol.module, statement.line, statement.text))
                waiting += statement.uses
        # Statements count in their order, wherever in the file they stand.
        return hash_values([(module, text) for module, _, text in sorted(texts)])

    def _spec(self, module: str) -> ModuleSpec | None:
        """That of a module whose source counts."""
        top = module.partition(".")[0]
        if top not in self.packages and _is_library(top):
            return None
        spec = _find(module)
        return spec if spec and str(spec.origin).endswith(".py") else None


class _Statement(NamedTuple):
    line: int
    text: str
    uses: list[Symbol]


class _Loaded(NamedTuple):
    """A cache key that lasts as long as the code in memory does: reloading makes a new spec."""

    identity: int
    spec: ModuleSpec

    def __hash__(self) -> int:
        return self.identity


def _find(module: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(module), "__spec__", None) or _find_file(module)


@functools.cache
def _find_file(module: str) -> ModuleSpec | None:
    """Unlike `find_spec`, it does not import the packages above."""
    if not (parent := module.rpartition(".")[0]):
        return None if module in sys.modules else importlib.util.find_spec(module)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(module, folders) if folders else None


def _is_library(package: str) -> bool:
    if package in sys.stdlib_module_names or not (spec := _find(package)):
        return True
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any({"site-packages", "dist-packages"} & {*Path(place).parts} for place in places)


@functools.cache
def _statements(loaded: _Loaded, without: frozenset[str]) -> dict[str, list[_Statement]]:
    """A module's top-level statements, by the name that each defines."""
    spec, found = loaded.spec, defaultdict(list)
    tree = ast.parse(Path(str(spec.origin)).read_bytes())
    used = _strip(tree, without)
    for node in _top_level(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, targets in _imports(node, spec):
                # Outside a package's `__init__`, an unused import is there for its effects.
                idle = name not in used and spec.submodule_search_locations is None
                statement = _Statement(0, f"{name} = {targets}", targets)
                found[EFFECTS if idle or name == EVERYTHING else name].append(statement)
            continue
        uses = []
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                uses.append(Symbol(spec.name, part.id))
            elif isinstance(part, ast.Import | ast.ImportFrom):
                uses += [target for _, targets in _imports(part, spec) for target in targets]
        for name in _defined_by(node):
            found[name].append(_Statement(node.lineno, ast.unparse(node), uses))
    if used & DYNAMIC:
        found[EFFECTS].append(_Statement(0, "", [Symbol(spec.name, EVERYTHING)]))
    return dict(found)


def _strip(tree: ast.Module, without: frozenset[str]) -> set[str]:
    """Remove docstrings and the methods `without`, and return the names that the module used."""
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node, clean=False) is not None :]
        if isinstance(node, ast.ClassDef):
            gone = {name.removeprefix(f"{node.name}.") for name in without}
            node.body = [part for part in node.body if getattr(part, "name", "") not in gone]
    names = (getattr(node, field, "") for node in nodes for field in ("attr", "name"))
    special = {name for name in names if str(name).startswith("__")}
    return special | {node.id for node in nodes if isinstance(node, ast.Name)}


def _top_level(tree: ast.Module) -> Iterator[ast.stmt]:
    for node in tree.body:
        match node:
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):  # a lazy package's members
                yield from node.body
            case ast.If() if ast.unparse(node.test) == NEVER_RUN:
                pass
            case _:
                yield node


def _imports(
    node: ast.Import | ast.ImportFrom, spec: ModuleSpec
) -> Iterator[tuple[str, list[Symbol]]]:
    """Each name that it binds, and what that may stand for."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            top = alias.name.partition(".")[0]
            yield alias.asname or top, [Symbol(name, EVERYTHING) for name in (top, alias.name)]
        else:
            source = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), spec.parent
            )
            submodule = Symbol(f"{source}.{alias.name}", EVERYTHING)
            yield alias.asname or alias.name, [Symbol(source, alias.name), submodule]


def _defined_by(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            inert = all(INERT.search(ast.unparse(hook)) for hook in node.decorator_list)
            return [node.name if inert else EFFECTS]
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            return [part.id if isinstance(part, ast.Name) else EFFECTS for part in parts]
    return [EFFECTS]
