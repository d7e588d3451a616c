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

from fastcmv._compiler.copying import (
    FunctionCopier,
    Identity,
    code_objects,
    python_function,
    with_code,
)
from fastcmv._errors import ModelError

_PLAIN_ARRAYS = (np.ndarray, np.memmap, np.recarray)  # other subclasses change the arithmetic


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
            self._fingerprint.append(Identity(value))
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
