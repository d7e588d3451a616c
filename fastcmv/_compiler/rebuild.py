"""Copy a function with other values for all that it reads: globals, closure and defaults."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

from numba.core.typing.templates import builtin_registry

_LIBRARIES = ("numpy", "numba", "scipy", "math", "cmath", "random", "operator", "builtins")


def _is_users_module(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    return is_module and value.__name__.partition(".")[0] not in (*_LIBRARIES, "fastcmv")


def python_function(value: Any) -> types.FunctionType | None:
    """The Python code behind a user's own function, jitted or not."""
    function = getattr(value, "py_func", value) if callable(value) else None
    if not isinstance(function, types.FunctionType):
        return None
    module = function.__module__ or ""
    theirs = module.partition(".")[0] in _LIBRARIES or module.startswith(
        ("fastcmv.kernels", "fastcmv.logpdf")
    )
    return None if theirs else function


def _is_overloaded(function: Any) -> bool:
    """Whether Numba has a version of its own, which the Python body need not resemble."""
    templates = (kind.templates[0] for known, kind in builtin_registry.globals if known is function)
    return any("register_jitable" not in repr(vars(t).get("_overload_func")) for t in templates)


@functools.lru_cache(maxsize=1024)
def code_objects(code: types.CodeType) -> tuple[types.CodeType, ...]:
    """A function's code, and that of the functions and comprehensions inside it."""
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return (code, *(each for const in inner for each in code_objects(const)))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    """The globals that it loads. Its other names are attributes, such as the `rng` of ``p.rng``."""
    instructions = (each for inner in code_objects(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class Rebuilder:
    """Walks from a function through its helpers and modules, copying as it goes.

    ``on_function`` turns each copy into what its callers will see, before its globals and closure
    are filled in (helpers may be recursive). ``on_value`` replaces everything else.
    """

    def __init__(
        self, on_value: Callable[[Any], Any], on_function: Callable[[Any], Any] = lambda copy: copy
    ) -> None:
        self._on_function, self._on_value = on_function, on_value
        self._done: dict[Any, Any] = {}
        self.copies: list[types.FunctionType] = []
        self.trail: list[Any] = []  # what was read where, in order

    def function(self, source: types.FunctionType) -> Any:
        if source in self._done:
            self.trail.append(list(self._done).index(source))
            return self._done[source]
        code = source.__code__
        names = sorted({name for each in code_objects(code) for name in each.co_names})
        cells = tuple(types.CellType() for _ in code.co_freevars)
        scope = {"__name__": source.__module__}
        copy = types.FunctionType(code, scope, source.__name__, None, cells)
        self.trail.append(code)
        self.copies.append(copy)
        copy.__defaults__ = self._value(source.__defaults__ or (), names)
        keywords = source.__kwdefaults__ or {}
        copy.__kwdefaults__ = self._read(keywords, [*keywords, *names], ())
        self._done[source] = self._on_function(copy)

        loaded = {k: source.__globals__[k] for k in _globals_of(code) if k in source.__globals__}
        scope |= self._read(loaded, names, ())
        for cell, original in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = self._value(_contents(original), names)
        return self._done[source]

    def _read(self, scope: dict[str, Any], names: list[str], inside: tuple[Any, ...]) -> Any:
        found = [name for name in names if name in scope]
        self.trail.append(tuple(found))
        return {name: self._value(scope[name], names, inside) for name in found}

    def _value(self, value: Any, names: list[str], inside: tuple[Any, ...] = ()) -> Any:
        if (function := python_function(value)) and not _is_overloaded(value):
            return self.function(function)
        if isinstance(value, tuple | list):  # Numba takes no list from outside
            make = getattr(value, "_make", tuple)
            self.trail.append((type(value), len(value)))
            return make(self._value(item, names, inside) for item in value)
        if _is_users_module(value) and value not in inside:
            return module_with(value, self._read(vars(value), names, (*inside, value)))
        return self._on_value(value)


class _StandIn(types.ModuleType):
    """A plain module would be pickled by its name, and lose the replacements."""

    def __reduce__(self) -> tuple[Any, ...]:
        return module_with, vars(self)["__made_from__"]


def module_with(module: types.ModuleType, replacements: dict[str, Any]) -> types.ModuleType:
    """A stand-in for a module, with some of its attributes replaced."""
    proxy = _StandIn(module.__name__)
    vars(proxy)["__made_from__"] = module, replacements
    vars(proxy).update(replacements, __getattr__=functools.partial(getattr, module))
    return proxy
