"""Names that a package exports but imports only when they are first used."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's ``__getattr__``, ``__dir__`` and ``__all__``.

    The names are those that its ``__init__.py`` imports under ``if TYPE_CHECKING``, which is also
    where editors look.
    """
    namespace = vars(sys.modules[package])
    source = ast.parse(Path(namespace["__file__"]).read_text("utf-8"))
    (block,) = (node for node in source.body if isinstance(node, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    home_of = {alias.name: node.module or "" for node in imports for alias in node.names}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if home_of[name] == package:
            return importlib.import_module(f"{package}.{name}")
        namespace[name] = getattr(importlib.import_module(home_of[name]), name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *home_of}), sorted(home_of)
