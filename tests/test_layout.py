"""The one rule of the package's layout that neither import-linter nor ruff can state."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "paddle_moe_ops"


def imported_paths(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)


def test_no_folder_imports_anothers_private_names():
    found = [
        f"{file.relative_to(PACKAGE)} imports {'.'.join(path)}"
        for file in PACKAGE.rglob("*.py")
        for path in imported_paths(file)
        if path[0] == PACKAGE.name and path[1:2] != [file.relative_to(PACKAGE).parts[0]]
        if any(part.startswith("_") and part != "_paddle" for part in path)
    ]
    assert found == []
