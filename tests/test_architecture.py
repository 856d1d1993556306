import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_packages(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.split(".")[0]


@pytest.mark.parametrize(("folder", "above"), [("dape_d2", {"fewshot"}), ("fewshot", set())])
def test_imports_run_one_way(folder, above):
    packages = set(imported_packages(folder))
    assert "detectron2" in packages
    assert not packages & {"tools", "dape_tools", *above}
