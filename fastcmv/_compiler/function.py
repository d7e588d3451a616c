"""A user's function, checked and copied with all that it reads at the moment it is handed in."""

import dis
import functools
import hashlib
import inspect
import itertools
import random
import types
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle
import numpy as np

from fastcmv._errors import ModelError
from fastcmv._numba.compat import has_own_overload

# Numba has its own versions of their functions, so these are not copied.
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


@functools.lru_cache(maxsize=1024)
def _code_objects(code: types.CodeType) -> tuple[types.CodeType, ...]:
    """A function's code, and that of the functions and comprehensions inside it."""
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return (code, *(each for const in inner for each in _code_objects(const)))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    """The globals that it loads. Its other names are attributes, such as the `rng` of ``p.rng``."""
    instructions = (each for inner in _code_objects(code) for each in dis.get_instructions(inner))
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

    def function(self, source: types.FunctionType) -> Any:
        """The copy of ``source``, as ``on_function`` made it."""
        if source in self._done:
            self.fingerprint.append(list(self._done).index(source))
            return self._done[source]
        code = source.__code__
        names = sorted({name for each in _code_objects(code) for name in each.co_names})
        cells = tuple(types.CellType() for _ in code.co_freevars)
        scope = {"__name__": source.__module__}
        copy = types.FunctionType(code, scope, source.__name__, None, cells)
        self.fingerprint.append(code)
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
        """Copies of those entries of ``scope`` that the code ``names``."""
        found = [name for name in names if name in scope]
        self.fingerprint.append(tuple(found))
        return {name: self._value(scope[name], names, inside) for name in found}

    def _value(self, value: Any, names: list[str], inside: tuple[Any, ...] = ()) -> Any:
        """``inside`` holds the modules that are being copied, since one may import itself."""
        if (function := python_function(value)) and not has_own_overload(value):
            return self.function(function)
        if isinstance(value, tuple | list):  # Numba takes no list from outside
            make = getattr(value, "_make", tuple)
            self.fingerprint.append((type(value), len(value)))
            return make(self._value(item, names, inside) for item in value)
        if _is_users_module(value) and value not in inside:
            return module_with(value, self._read(vars(value), names, (*inside, value)))
        return self._on_value(value)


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


class _Identity:
    """A key for any object. It keeps the object alive, so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _is_global_randomness(value: Any) -> bool:
    owner = getattr(value, "__self__", value) if callable(value) else value
    if isinstance(owner, types.ModuleType):
        return owner.__name__ in ("random", "numpy.random")
    return isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random")


def _reads_numpy_random(function: types.FunctionType) -> bool:
    """Whether its code has ``np.random``, by whatever name it knows NumPy."""
    cells = list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in _code_objects(function.__code__):
        if "random" in code.co_names:
            scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
            words = [each.argval for each in dis.get_instructions(code)]
            owners = (word for word, after in itertools.pairwise(words) if after == "random")
            if any(isinstance(word, str) and scope.get(word) is np for word in owners):
                return True
    return False


def _plain(name: str, given: Any) -> Any:
    """A Python function for whatever may stand for one."""
    if function := python_function(given):
        return function
    if isinstance(given, functools.partial) and (function := python_function(given.func)):
        return _with_defaults(function, given)
    if not callable(given):
        value = np.asarray(given, float)[()]
        return lambda: value
    if getattr(given, "nin", None) == 1 or inspect.isbuiltin(given):
        return lambda x: given(x)
    raise ModelError(f"{name} must be a lambda, a def, an @njit function or a constant: {given!r}")


def _with_defaults(function: types.FunctionType, partial: Any) -> types.FunctionType:
    """The function with all its arguments keyword-only, and those of a partial as defaults."""
    code = function.__code__
    bound = inspect.signature(function).bind_partial(*partial.args, **partial.keywords)
    bound.apply_defaults()
    count = code.co_argcount + code.co_kwonlyargcount
    code = code.replace(co_argcount=0, co_posonlyargcount=0, co_kwonlyargcount=count)
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    copy.__kwdefaults__ = dict(bound.arguments)
    return copy


class UserFunction:
    """A copy of a function and of everything that it reads, which later changes cannot reach.

    Two are equal if their code and those values are, so equal ones are compiled once.
    """

    def __init__(self, name: str, given: Any, allowed: Collection[str]) -> None:
        self.name = name
        self.allowed = tuple(allowed)
        copier = FunctionCopier(self._freeze)
        self._fingerprint = copier.fingerprint
        self.python: types.FunctionType = copier.function(_plain(name, given))
        self._key = (self.allowed, *self._fingerprint)
        self._hash = hash(self._key)
        if any(map(_reads_numpy_random, copier.copies)):
            raise self._escapes_the_seed()
        self.arguments, self.defaults = read_signature(name, self.python, self.allowed)

    def _freeze(self, value: Any) -> Any:
        """A value that later changes cannot reach. It also enters the fingerprint."""
        if _is_global_randomness(value):
            raise self._escapes_the_seed()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = np.array(value, order="C")
            self._fingerprint.append((value.dtype, value.shape, hashlib.sha256(value).digest()))
        elif isinstance(value, np.generic):  # whose repr follows NumPy's print options
            self._fingerprint.append((value.dtype, value.tobytes()))
        elif isinstance(value, int | float | complex | str | bytes | None):
            self._fingerprint.append((type(value), repr(value)))
        else:
            self._fingerprint.append(_Identity(value))
        return value

    def _escapes_the_seed(self) -> ModelError:
        return ModelError(
            f"{self.name} draws from np.random or random, which would escape the seed. Use the "
            "argument rng or z of transition, after_step or sample"
        )

    def renamed(self, name: str) -> "UserFunction":
        """The same function, under the name that errors should give it."""
        other = object.__new__(UserFunction)
        vars(other).update(vars(self), name=name)
        return other

    def names(self, *arguments: str) -> bool:
        """Whether the function names any of these arguments, and may."""
        return any(name in self.arguments and name in self.allowed for name in arguments)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UserFunction):
            return False
        return other.name == self.name and other._key == self._key

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.name, cloudpickle.dumps(self.python), self.allowed)


def _unpickle(name: str, function: bytes, allowed: tuple[str, ...]) -> UserFunction:
    return UserFunction(name, cloudpickle.loads(function), allowed)


def read_signature(
    name: str, function: Callable[..., Any], allowed: Collection[str]
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """A function's arguments and defaults. One that is neither allowed nor optional is refused."""
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if starred or (each.name not in allowed and each.default is each.empty):
            raise ModelError(
                f"{name} has the argument '{each.replace(annotation=each.empty)}', but may only "
                f"name: {', '.join(allowed)}. Any other argument needs a default value"
            )
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return tuple(each.name for each in parameters), defaults
