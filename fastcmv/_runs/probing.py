"""Describe a user's function by what it does, so that it is known again when tidied.

It is called in plain Python at fixed pseudo-random arguments of all sizes, the *probes*. A constant
that can be nudged without changing any answer is *hidden*: it is a threshold, or lies in a branch
that no probe took. Hidden constants are listed, and further probes go to both sides of them.

Checkpoints hold these descriptions, so a change to the probes needs new names in `identity`.
"""

import contextlib
import dis
import functools
import hashlib
import math
import sys
import types
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcmv._compiler.function import FunctionCopier, UserFunction, code_objects
from fastcmv._compiler.names import by_name
from fastcmv._numba.arrays import Floats

# For each argument its shape, or for m, p and c the names and shapes of the fields.
Shapes = tuple[tuple[str, Any], ...]

_PROBES = 96  # more find rarer branches, and lengthen the first save and the header
_NUDGE = 1e-6  # of a constant: far above rounding, and unlikely to carry a threshold past a probe
_TREMOR = 1e-11  # of the arguments: what this does to an answer, rounding may do too
_ROUNDING = 1e-14  # the least tolerance, for an answer that cancels to zero
_MOST_LINES = 20_000  # of one call, since a loop may never end at arguments that no run has
_SHORT_ARRAY = 64  # up to this size each element counts as a constant; a longer one is a table
# Small counts, and then sizes that are unlikely to be anyone's threshold.
_SIZES = np.r_[0.0, 1.0, 2.0, 3.0, 1.07 * 10.0 ** np.r_[-9, -6, -3:4:0.5, 4, 6, 9]]
_BUNDLES = ("m", "p", "c")


class Behaviour(NamedTuple):
    answers: list[float]  # a checksum of the result at each probe; NaN where it has none
    tolerances: list[float]
    hidden: list[float]
    tables: list[float]  # checksums of the long arrays that it reads


def checksum(value: Any) -> float:
    """A sum in which each place has its own weight. Unlike a hash, it forgives rounding."""
    flat = np.ravel(value).astype(float, casting="same_kind")  # a complex result is no answer
    flat = np.nan_to_num(flat, nan=np.nan, posinf=7.0, neginf=-11.0)  # any marks would do
    return float(np.sum(flat * (1 + np.arange(flat.size) * math.pi % 1)))


@functools.lru_cache(maxsize=256)
def behaviour(function: UserFunction, shapes: Shapes) -> Behaviour:
    constants, tables = _constants(function)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        probes = _Probes(shapes, _SIZES)
        plain = list(probes.answers(function))
        hidden = [each for each in constants if _is_hidden(each, function, probes, plain)]
        answers = []
        shaken = []
        # Just below each, on it, just above, and well into its branch.
        near_hidden = np.outer(hidden, [0.999, 1.0, 1.001, 1.6]).ravel()
        for sizes in [_SIZES, np.r_[near_hidden, 0.3]] if hidden else [_SIZES]:
            answers += list(_Probes(shapes, sizes).answers(function))
            shaken += list(_Probes(shapes, sizes, _TREMOR).answers(function))
        tolerances = (
            10 * np.abs(np.subtract(answers, shaken)) + _TREMOR * np.abs(answers) + _ROUNDING
        )
    return Behaviour(answers, tolerances.tolist(), hidden, tables)


def _is_hidden(size: float, function: UserFunction, probes: "_Probes", plain: list[float]) -> bool:
    def shows(step: float) -> bool:
        pairs = zip(plain, probes.answers(function, size, step), strict=True)
        return not all(math.isnan(a) or math.isclose(a, b, rel_tol=1e-9) for a, b in pairs)

    # A whole number may be a count or a shift, which a small nudge leaves as it is.
    return not (shows(size * _NUDGE) or (size.is_integer() and shows(1) and shows(-1)))


class _FrozenGenerator(np.random.RandomState):
    """``rng``, from the streams that NumPy will never change."""

    def integers(self, low: Any, high: Any = None, size: Any = None, endpoint: bool = False) -> Any:
        if high is None:
            return self.randint(low + endpoint, size=size)
        return self.randint(low, high + endpoint, size)


class _Probes:
    """Arguments of the given ``sizes``. They go by name, so the order of a dict does not matter."""

    def __init__(self, shapes: Shapes, sizes: Floats, tremor: float = 0.0) -> None:
        self._shapes = shapes
        self._numbers = functools.cache(functools.partial(_numbers, sizes, tremor))

    def answers(
        self, function: UserFunction, size: float = 0.0, step: float = 0.0
    ) -> Iterator[float]:
        """With its constants of that ``size`` moved away from zero by ``step``."""
        copier = FunctionCopier(lambda value: _nudge(value, size, step))
        python = copier.function(function.python)
        for copy in copier.copies:
            copy.__code__ = _nudge(copy.__code__, size, step)
        codes = {code for copy in copier.copies for code in code_objects(copy.__code__)}
        for probe in range(_PROBES):
            arguments = {name: self._argument(name, shape, probe) for name, shape in self._shapes}
            try:
                with _line_limit(codes):
                    result = python(**arguments)
                answer = checksum(arguments["out"] if result is None else result)
            except Exception:  # the probe lies outside its domain
                answer = math.nan
            yield answer

    def _argument(self, name: str, shape: Any, probe: int) -> Any:
        if name in _BUNDLES:
            return by_name({k: self._argument(f"{name}.{k}", each, probe) for k, each in shape})
        if name == "rng":
            return _FrozenGenerator(probe)
        if name == "out":
            return np.zeros(shape)
        return np.resize(self._numbers(name)[probe], shape)[()]


def _numbers(sizes: Floats, tremor: float, name: str) -> Floats:
    """A row for each probe. It is repeated to fill an argument that is longer."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    shape = (_PROBES, 37)  # a prime, so that the rows of a matrix differ
    tame = random.uniform(0.25, 0.75, shape)
    wild = random.choice(sizes, shape) * random.choice([-1, 1], shape)
    # Few functions are defined everywhere, so most probes have some arguments that are tame.
    wildness = np.linspace(-0.1, 1.3, _PROBES)[:, None] * (0.5 if name.startswith("p.") else 1)
    numbers = np.where(random.uniform(size=shape) < wildness, wild, tame)
    numbers[::3] = np.abs(numbers[::3])
    if name == "y":
        numbers[::2] = np.ceil(numbers[::2])  # it may be a count
    return np.where(numbers % 1, numbers * (1 + tremor * random.normal(size=shape)), numbers)


@contextlib.contextmanager
def _line_limit(codes: set[types.CodeType]) -> Iterator[None]:
    """Raise once these functions have run too many lines."""
    lines = iter(range(_MOST_LINES))

    def count(frame: types.FrameType, *_: Any) -> Any:
        if frame.f_code not in codes:
            return None
        if next(lines, None) is None:
            raise TimeoutError
        return count

    debugger = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(debugger)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _nudge(value: Any, size: float, step: float) -> Any:
    """A constant, or code, with the numbers of this size made larger by ``step``."""
    if not step:
        return value
    if isinstance(value, types.CodeType):
        constants = _nudge(value.co_consts, size, step)
        code = bytearray(value.co_code)
        for each in dis.get_instructions(value):
            # From Python 3.14 on, a small integer is part of its instruction.
            if each.opname == "LOAD_SMALL_INT" and each.argval == size and len(constants) < 256:
                code[each.offset : each.offset + 2] = dis.opmap["LOAD_CONST"], len(constants)
                constants += (_nudge(each.argval, size, step),)
        return value.replace(co_consts=constants, co_code=bytes(code))
    if type(value) is tuple:
        return tuple(_nudge(each, size, step) for each in value)
    numeric = _is_number(value) or (_is_array(value) and value.size <= _SHORT_ARRAY)
    if numeric and np.any(np.abs(value) == size):
        return value + np.sign(value) * (np.abs(value) == size) * step
    return value


def _loads_constant(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasconst or instruction.opname == "LOAD_SMALL_INT"


def _contents(function: UserFunction) -> tuple[list[dis.Instruction], list[Any]]:
    """The instructions of a function and its helpers, and the values that they read outside."""
    values: list[Any] = []
    copier = FunctionCopier(values.append)
    copier.function(function.python)
    codes = (code for copy in copier.copies for code in code_objects(copy.__code__))
    return [each for code in codes for each in dis.get_instructions(code)], values


def _constants(function: UserFunction) -> tuple[list[float], list[float]]:
    """The sizes of its numbers, and the checksums of its tables."""
    instructions, values = _contents(function)
    values += [each.argval for each in instructions if _loads_constant(each)]
    sizes: set[float] = set()
    tables = set()
    while values:
        value = values.pop()
        if isinstance(value, tuple | frozenset):
            values += value
        elif _is_array(value) and value.size > _SHORT_ARRAY:
            tables.add(checksum(value))
        elif _is_array(value) or _is_number(value):
            sizes.update(np.abs(np.ravel(value).astype(float)).tolist())
    return sorted(size for size in sizes if 0 < size < math.inf), sorted(tables)


@functools.lru_cache(maxsize=256)
def code_digest(function: UserFunction) -> str:
    """The same for the same code and values, in any process of the same version of Python."""
    instructions, values = _contents(function)
    words = [f"{each.opname} {_text(each.argval)}" for each in instructions]
    return hashlib.sha256("\n".join([*words, *map(_text, values)]).encode()).hexdigest()


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, frozenset):
        return str(sorted(map(repr, value)))
    if isinstance(value, int | float | complex | str | bytes | tuple | slice | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
