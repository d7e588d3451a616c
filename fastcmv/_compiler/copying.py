"""Copy a function with all that it reads: its globals, closure, defaults and helpers."""

import dis
import functools
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from copy import copy as shallow_copy, deepcopy
from typing import Any, NamedTuple

from numba.extending import is_jitted

from fastcmv._numba.compat import declared_signatures, has_own_overload

# Numba has its own versions of their functions, so these are not copied.
_LIBRARIES = ("numpy", "numba", "scipy", "math", "cmath", "random", "operator", "builtins")
_OWN_KERNELS = ("fastcmv.kernels", "fastcmv._kernels", "fastcmv.logpdf")


def _is_users_module(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    return is_module and value.__name__.partition(".")[0] not in (*_LIBRARIES, "fastcmv")


def python_function(value: Any) -> types.FunctionType | None:
    """The Python code behind a user's own function, jitted or not."""
    function = value.py_func if is_jitted(value) else value
    if not isinstance(function, types.FunctionType):
        return None
    module = function.__globals__.get("__name__", "")  # functools.wraps overwrites __module__
    theirs = module.partition(".")[0] in _LIBRARIES or module.startswith(_OWN_KERNELS)
    return None if theirs else function


class Declared(NamedTuple):
    """What ``@njit`` adds to a function's meaning, which a copy must keep."""

    signatures: tuple[Any, ...] = ()
    locals: tuple[tuple[str, Any], ...] = ()  # like the signatures, these types convert numbers
    checks_division: bool = False  # by Numba's default, any division by zero raises


def declarations(function: Any) -> Declared:
    if is_jitted(function):
        checks = function.targetoptions.get("error_model", "python") == "python"
        return Declared(declared_signatures(function), tuple(function.locals.items()), checks)
    return vars(function).get("__declared__", Declared())


def with_code(function: Any, code: types.CodeType) -> types.FunctionType:
    """A function with the same globals, closure and declarations, but with no defaults."""
    source = function.py_func if is_jitted(function) else function
    copy = types.FunctionType(code, dict(source.__globals__), closure=source.__closure__)
    vars(copy)["__declared__"] = declarations(function)
    return copy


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


class FunctionCopier:
    """Copies a function and its helpers, with new values for globals, closures and defaults.

    ``on_function`` turns each copy into what its callers will see, before its globals and closure
    are filled in (helpers may be recursive). ``on_value`` replaces everything else.
    """

    def __init__(
        self, on_value: Callable[[Any], Any], on_function: Callable[[Any], Any] = lambda copy: copy
    ) -> None:
        self._on_function = on_function
        self._on_value = on_value
        self._done: dict[Any, Any] = {}
        self.copies: list[types.FunctionType] = []
        self.fingerprint: list[Any] = []  # equal for two functions whose copies are equivalent

    def function(self, given: Any) -> Any:
        """The copy of a function, jitted or not, as ``on_function`` made it."""
        if given in self._done:
            self.fingerprint.append(list(self._done).index(given))
            return self._done[given]
        source = given.py_func if is_jitted(given) else given
        code = source.__code__
        names = sorted({name for each in code_objects(code) for name in each.co_names})
        cells = tuple(types.CellType() for _ in code.co_freevars)
        scope = {"__name__": source.__globals__.get("__name__", "__main__")}
        copy = types.FunctionType(code, scope, source.__name__, None, cells)
        vars(copy)["__declared__"] = declarations(given)
        self.fingerprint.append((code, declarations(given)))
        self.copies.append(copy)
        copy.__defaults__ = self._value(source.__defaults__ or (), names)
        keywords = source.__kwdefaults__ or {}
        copy.__kwdefaults__ = self._read(keywords, [*keywords, *names], ())
        self._done[given] = self._on_function(copy)

        loaded = {k: source.__globals__[k] for k in _globals_of(code) if k in source.__globals__}
        scope |= self._read(loaded, names, ())
        for cell, original in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = self._value(_contents(original), names)
        return self._done[given]

    def _read(self, scope: dict[str, Any], names: list[str], inside: tuple[Any, ...]) -> Any:
        """Copies of those entries of ``scope`` that the code ``names``."""
        found = [name for name in names if name in scope]
        self.fingerprint.append(tuple(found))
        return {name: self._value(scope[name], names, inside) for name in found}

    def _value(self, value: Any, names: list[str], inside: tuple[Any, ...] = ()) -> Any:
        """``inside`` holds the modules that are being copied, since one may import itself."""
        if python_function(value) and not has_own_overload(value):
            return self.function(value)
        if isinstance(value, tuple | list):  # Numba takes no list from outside
            make = getattr(value, "_make", tuple)
            self.fingerprint.append((type(value), len(value)))
            return make(self._value(item, names, inside) for item in value)
        if _is_users_module(value) and value not in inside:
            return module_with(value, self._read(vars(value), names, (*inside, value)))
        return self._on_value(value)


class _PythonCopier(FunctionCopier):
    """For a function that runs in Python, and so may read any object.

    A library's objects are shared unless they say how they are copied: ``copy.deepcopy`` turns
    SciPy's ``Normal(mu=9)``, for one, into a standard normal.
    """

    def __init__(self) -> None:
        super().__init__(lambda value: value)
        self._objects: dict[Identity, Any] = {}  # so that two names for one object still share it

    def function(self, given: Any) -> Any:
        copy = super().function(given)
        functools.update_wrapper(copy, given)  # its name and attributes
        del copy.__wrapped__
        vars(copy).update(vars(given))  # a decorator's own __wrapped__ lends it a signature
        copy.__globals__.update(given.__globals__ | copy.__globals__)  # for imports and eval
        return copy

    def _value(self, value: Any, names: list[str], inside: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, types.FunctionType):
            return value if _is_installed(inspect.getfile(value)) else self.function(value)
        if isinstance(value, types.ModuleType):
            return super()._value(value, names, inside) if _is_users_own(value) else value
        key = Identity(value)
        if key not in self._objects:
            self._objects[key] = value  # for an object that holds itself
            self._objects[key] = self._object(value, lambda item: self._value(item, names, inside))
        return self._objects[key]

    def _object(self, value: Any, copy_of: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if kind in (tuple, list, set):
            return kind(map(copy_of, value))
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(map(copy_of, value))
        if kind is dict:
            return {key: copy_of(item) for key, item in value.items()}
        if kind is functools.partial:
            return kind(copy_of(value.func), *copy_of(value.args), **copy_of(value.keywords))
        if kind is types.MethodType:
            return kind(copy_of(value.__func__), copy_of(value.__self__))
        if hasattr(kind, "__deepcopy__"):  # arrays and tables
            return deepcopy(value)
        ours = kind is types.SimpleNamespace or _is_users_own(inspect.getmodule(kind))
        if ours and hasattr(value, "__dict__") and not isinstance(value, type):
            copy = shallow_copy(value)
            vars(copy).update(copy_of(vars(value)))
            return copy
        return value


def _is_users_own(module: Any) -> bool:
    if module is None or module.__name__ in sys.builtin_module_names:
        return False
    return not _is_installed(getattr(module, "__file__", None) or "")


def _is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to a library, whose globals are no part of a model."""
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    return file.startswith((*folders, package, "<frozen"))


def frozen_for_python(given: Any) -> Any:
    """A copy of a function or another object, and of all that it reads, to be called in Python."""
    copier = _PythonCopier()
    is_function = isinstance(given, types.FunctionType)
    return copier.function(given) if is_function else copier._value(given, [])


class _ModuleCopy(types.ModuleType):
    """A plain module would be pickled by its name, and lose the replacements."""

    def __reduce__(self) -> tuple[Any, ...]:
        return module_with, vars(self)["__made_from__"]


def module_with(module: types.ModuleType, replacements: dict[str, Any]) -> types.ModuleType:
    """A copy of a module, with some of its attributes replaced."""
    proxy = _ModuleCopy(module.__name__)
    vars(proxy)["__made_from__"] = module, replacements
    vars(proxy).update(replacements, __getattr__=functools.partial(getattr, module))
    return proxy


class Identity:
    """A key for any object. It keeps the object alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value
