"""A user's function, checked and copied with all that it reads at the moment it is handed in."""

import dis
import functools
import hashlib
import inspect
import itertools
import os
import random
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Collection
from copy import copy as shallow_copy, deepcopy
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numba.extending import is_jitted

from fastcmv._errors import ModelError
from fastcmv._numba.compat import declared_signatures, has_own_overload

# Numba has its own versions of their functions, so these are not copied.
_LIBRARIES = ("numpy", "numba", "scipy", "math", "cmath", "random", "operator", "builtins")
_OWN_KERNELS = ("fastcmv.kernels", "fastcmv._kernels", "fastcmv.logpdf")
_PLAIN_ARRAYS = (np.ndarray, np.memmap, np.recarray)  # other subclasses change the arithmetic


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
    """The types that were given to ``@njit``. They convert numbers, so a copy must keep them."""

    signatures: tuple[Any, ...] = ()
    locals: tuple[tuple[str, Any], ...] = ()


def declared_types(function: Any) -> Declared:
    if is_jitted(function):
        return Declared(declared_signatures(function), tuple(function.locals.items()))
    return vars(function).get("__declared__", Declared())


def with_code(function: Any, code: types.CodeType) -> types.FunctionType:
    """A function with the same globals, closure and declared types, but with no defaults."""
    source = function.py_func if is_jitted(function) else function
    copy = types.FunctionType(code, dict(source.__globals__), closure=source.__closure__)
    vars(copy)["__declared__"] = declared_types(function)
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
        vars(copy)["__declared__"] = declared_types(given)
        self.fingerprint.append((code, declared_types(given)))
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
        self._objects: dict[_Identity, Any] = {}  # so that two names for one object still share it

    def function(self, given: Any) -> Any:
        copy = super().function(given)
        functools.update_wrapper(copy, given)  # its name and attributes
        del copy.__wrapped__
        vars(copy).update(vars(given))  # a decorator's own __wrapped__ lends it a signature
        copy.__globals__.update(given.__globals__ | copy.__globals__)  # for imports and eval
        return copy

    def _value(self, value: Any, names: list[str], inside: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, types.FunctionType):
            return value if _is_installed(inspect.getfile(value)) else self.function(value)
        if isinstance(value, types.ModuleType):
            return super()._value(value, names, inside) if _is_users_own(value) else value
        key = _Identity(value)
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
    return file.startswith((*folders, "<frozen", os.path.dirname(os.path.dirname(__file__))))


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


def _masks_nothing(array: Any) -> bool:
    return type(array) is np.ma.MaskedArray and not np.ma.is_masked(array)


def _reads_numpy_random(function: types.FunctionType) -> bool:
    """Whether its code has ``np.random``, by whatever name it knows NumPy."""
    cells = list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in code_objects(function.__code__):
        if "random" in code.co_names:
            scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
            words = [each.argval for each in dis.get_instructions(code)]
            owners = (word for word, after in itertools.pairwise(words) if after == "random")
            if any(isinstance(word, str) and scope.get(word) is np for word in owners):
                return True
    return False


def _assigns_outside(function: types.FunctionType) -> bool:
    """Whether it assigns a ``nonlocal`` of the code around it, which Numba would make a local."""
    outside = set(function.__code__.co_freevars)
    return any(
        each.opname == "STORE_DEREF" and each.argval in outside and each.argval in code.co_freevars
        for code in code_objects(function.__code__)
        for each in dis.get_instructions(code)
    )


def _reads(function: types.FunctionType, name: str) -> bool:
    """Whether its code, or that of a function inside it, ever reads this argument."""
    code = function.__code__
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    # From Python 3.13 on, one instruction may take two names.
    found = (name in names if isinstance(names, tuple) else name == names for names in loads)
    return name in code.co_cellvars or any(found)


def _rebinds(function: types.FunctionType, name: str) -> bool:
    """Whether its code has ``name = ...``, other than by ``+=`` and the like."""
    instructions = dis.get_instructions(function.__code__)
    return any(
        each.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        and name == (each.argval[0] if isinstance(each.argval, tuple) else each.argval)
        and not (before.opname == "BINARY_OP" and before.argrepr.endswith("="))
        for before, each in itertools.pairwise(instructions)
    )


def _plain(name: str, given: Any) -> tuple[Any, Collection[str]]:
    """A Python function for whatever may stand for one, and the arguments that a partial fixed."""
    if python_function(given):
        return given, ()
    if type(given) is functools.partial and python_function(given.func):
        return _from_partial(name, given)
    if not callable(given):
        value = np.asarray(given, float)[()]
        return lambda: value, ()
    if getattr(given, "nin", None) == 1 or inspect.isbuiltin(given):
        return lambda x: given(x), ()
    raise ModelError(f"{name} must be a lambda, a def, an @njit function or a constant: {given!r}")


def _from_partial(name: str, partial: Any) -> tuple[types.FunctionType, Collection[str]]:
    """The function with all its arguments keyword-only, and those of the partial as defaults."""
    function: Any = python_function(partial.func)
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        bound = signature.bind_partial(*partial.args, **partial.keywords)
    except TypeError as error:
        raise ModelError(f"{name} is a partial that its function does not fit: {error}") from None
    fixed = set(bound.arguments)
    bound.apply_defaults()
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount
    code = code.replace(co_argcount=0, co_posonlyargcount=0, co_kwonlyargcount=count)
    copy = with_code(partial.func, code)
    copy.__kwdefaults__ = dict(bound.arguments)
    return copy, fixed


class UserFunction:
    """A copy of a function and of everything that it reads, which later changes cannot reach.

    Two are equal if their code and those values are, so equal ones are compiled once.
    """

    def __init__(self, name: str, given: Any, allowed: Collection[str]) -> None:
        self.name = name
        function, fixed = _plain(name, given)
        self.allowed = tuple(each for each in allowed if each not in fixed)
        copier = FunctionCopier(self._freeze)
        self._fingerprint = copier.fingerprint
        self.python: types.FunctionType = copier.function(function)
        self._key = (self.allowed, *self._fingerprint)
        self._hash = hash(self._key)
        if any(map(_reads_numpy_random, copier.copies)):
            raise self._escapes_the_seed()
        if any(map(_assigns_outside, copier.copies)):
            raise ModelError(f"{name} assigns a nonlocal: keep what must persist in the state")
        self.arguments, self.defaults = read_signature(name, self.python, self.allowed)
        self.fills_out = self.names("out") and _reads(self.python, "out")
        self.replaces_out = self.fills_out and _rebinds(self.python, "out")

    def _freeze(self, value: Any) -> Any:
        """A value that later changes cannot reach. It also enters the fingerprint."""
        if _is_global_randomness(value):
            raise self._escapes_the_seed()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if type(value) not in _PLAIN_ARRAYS and not _masks_nothing(value):
                raise ModelError(
                    f"{self.name} reads a {type(value).__name__}, which compiled code would take "
                    "for a plain array. Make it one first, by np.asarray or filled"
                )
            value = np.array(value, order="C")
            value.flags.writeable = False  # it becomes a constant of the machine code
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
