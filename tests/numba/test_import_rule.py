"""Numba's internals change between releases, so only two packages may import them."""

import ast
from pathlib import Path

import fastcmv

PACKAGE = Path(fastcmv.__file__).parent
MAY_USE_INTERNALS = ("_numba", "_compiler")
INTERNAL = ("llvmlite", "numba.core", "numba.cpython", "numba.np", "numba.parfors", "numba.misc")
INTERNAL += ("numba.mviewbuf",)


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_the_numba_layer_and_the_compiler_import_internals():
    importers = {
        file.relative_to(PACKAGE).parts[0]
        for file in PACKAGE.rglob("*.py")
        if any(name.startswith(INTERNAL) for name in imported_names(file))
    }
    assert importers == set(MAY_USE_INTERNALS)
