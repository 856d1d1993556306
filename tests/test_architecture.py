import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each part may import itself and those before it.
ORDER = {
    "dape_d2": "utils config weights ops losses modeling data evaluation engine predict analysis",
    "fewshot": "heads protocol methods config report pipeline export own_data general bench",
}
PARTS = [f"{package}.{part}" for package, parts in ORDER.items() for part in parts.split()]


def imports(node, package):
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names, level=level):
            source = resolve_name("." * level + (module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package)


def part_of(name):
    return ".".join(name.split(".")[:2])


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_one_way(package):
    edges = set()
    for file in {*(ROOT / package).rglob("*.py")} - {ROOT / package / "__init__.py"}:
        steps = file.relative_to(ROOT).with_suffix("").parts
        names = imports(ast.parse(file.read_bytes()), ".".join(steps[:-1]))
        edges |= {(".".join(steps[:2]), part_of(name)) for name in names}
    assert {source for source, _ in edges} <= {*PARTS}
    assert any(target in PARTS for _, target in edges)
    for source, target in edges:
        above = [*PARTS[PARTS.index(source) + 1 :], "tools", "dape_tools"]
        above += ["fewshot"] * (package == "dape_d2")
        assert target not in above and target.split(".")[0] not in above, source
