"""Imports point one way, and the heavy ones wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import mechx

PACKAGE = Path(mechx.__file__).parent
# A module imports from its own package and from earlier rows.
LAYERS = [
    ["version", "errors", "progress"],
    ["files"],
    ["tables"],
    ["views"],
    ["core"],
    ["tasks"],
    ["patching", "features", "training"],
    ["circuits"],
    ["interop", "reports"],
    ["results"],
    ["experiment"],
    ["api", "cli"],
    ["__init__", "__main__"],
]
LEVEL = {name: level for level, row in enumerate(LAYERS) for name in row}


def imported_packages(node):
    """The parts of mechx that this code imports when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "imports are absolute"
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if name.startswith("mechx."):
                yield name.split(".")[1]
    for child in ast.iter_child_nodes(node):
        yield from imported_packages(child)


def test_imports_point_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in imported_packages(ast.parse(path.read_text(encoding="utf-8"))):
            if other != own and LEVEL.get(other, LEVEL["api"]) >= LEVEL[own]:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {other}")
    assert wrong == []


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import mechx.cli", {"torch", "numpy", "rich", "jinja2"}),
        ("import mechx.views, mechx.tables", {"torch", "matplotlib", "pandas"}),
        ("from mechx import *", {"transformers", "pandas", "scipy", "sklearn", "matplotlib", "networkx"}),
    ],
)
def test_heavy_libraries_load_only_when_used(code, unwanted):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())
