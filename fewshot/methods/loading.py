"""From what `--method` says to a module: `a-b` for ours, or a file's path, or an import name."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from dape_d2.config import packaged_configs
from dape_d2.utils.errors import DapeError

from .method import Method


def method_files() -> dict[tuple[str, ...], Path]:
    """The packaged `fewshot/<method>_<preset>.yaml` files, by method and preset."""
    files = sorted((packaged_configs() / "fewshot").glob("*.yaml"))
    return {tuple(file.stem.rsplit("_", 1)): file for file in files}


def builtin_methods() -> list[str]:
    return list(dict.fromkeys(method for method, _ in method_files()))


def load_method(source: str | Path) -> Method:
    return method_module(source).METHOD


def method_name(source: str | Path) -> str:
    """What records and tables call it."""
    return method_module(source).__name__.rpartition(".")[2].replace("_", "-")


def method_source(source: str | Path) -> str:
    """The same method, for a process that may work in another folder."""
    return str(Path(source).resolve() if _is_path(source) else source)


def method_module(source: str | Path) -> ModuleType:
    """Importing it registers the method's architectures."""
    ours = builtin_methods()
    if str(source).replace("_", "-") in ours:
        return importlib.import_module(f".{str(source).replace('-', '_')}", __package__)
    module = _import_file(Path(source)) if _is_path(source) else _import_name(str(source), ours)
    if not isinstance(getattr(module, "METHOD", None), Method):
        raise DapeError(f"{source} must define METHOD, an instance of fewshot.methods.Method.")
    name = module.__name__.rpartition(".")[2].replace("_", "-")
    if name in ours and not module.__name__.startswith(f"{__package__}."):
        raise DapeError(f"{source} would pass for DAPE's own {name} in tables. Rename it.")
    return module


def _is_path(source: str | Path) -> bool:
    return isinstance(source, Path) or source.endswith(".py") or Path(source).name != source


def _import_name(name: str, ours: list[str]) -> ModuleType:
    _search(Path.cwd())
    try:
        if not name.startswith(".") and name:
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one that the module itself imports
    raise DapeError(
        f"There is no method {name!r}; choose from {', '.join(ours)}, or name a module of your "
        "own by its path or import name."
    )


def _import_file(path: Path) -> ModuleType:
    """As a module of its folder or package, so that it can import its neighbours."""
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    if not (file.is_file() and file.suffix == ".py"):
        raise DapeError(f"{path}: no such Python file.")
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    _search(root)
    try:
        found = importlib.util.find_spec(name)
    except ImportError:
        found = None
    if not (found and found.origin and Path(found.origin).resolve() == file):
        raise DapeError(
            f"{path} cannot be imported as {name}: that names another module. Rename it."
        )
    return importlib.import_module(name)


def _search(folder: Path) -> None:
    # Last, so that a user's file never stands in for a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
