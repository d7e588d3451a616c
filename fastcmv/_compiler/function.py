"""A user's function, checked and frozen at the moment that it is handed in."""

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

from fastcmv._compiler.rebuild import Rebuilder, code_objects, python_function
from fastcmv._errors import ModelError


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
    cells = list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for code in code_objects(function.__code__):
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
        self.name, self.allowed = name, tuple(allowed)
        rebuilder = Rebuilder(self._freeze)
        self._trail = rebuilder.trail
        self.python: types.FunctionType = rebuilder.function(_plain(name, given))
        self._key = (self.allowed, *self._trail)
        self._hash = hash(self._key)
        if any(map(_reads_numpy_random, rebuilder.copies)):
            raise self._escapes_the_seed()
        self.arguments, self.defaults = read_signature(name, self.python, self.allowed)

    def _freeze(self, value: Any) -> Any:
        if _is_global_randomness(value):
            raise self._escapes_the_seed()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = np.array(value, order="C")
            self._trail.append((value.dtype, value.shape, hashlib.sha256(value).digest()))
        elif isinstance(value, np.generic):  # whose repr follows NumPy's print options
            self._trail.append((value.dtype, value.tobytes()))
        elif isinstance(value, int | float | complex | str | bytes | None):
            self._trail.append((type(value), repr(value)))
        else:
            self._trail.append(_Identity(value))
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
        return isinstance(other, UserFunction) and (other.name, other._key) == (
            self.name,
            self._key,
        )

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
