"""Raise where Python or NumPy would, and where 64-bit integers would give another number.

Numba's operations go on in these cases, with a zero, a NaN or another array's memory. The checks
are emitted beside each operation as its types become machine code. Most fold away, and the others
do not stop a loop over particles from vectorising: see `Emitter._postpone`.

Floats that come from arguments or arrays are NumPy's, so ``1 / x`` may be infinite. Those made only
from literals, integers and ``math`` are Python's, which raises.
"""

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, ir as numba_ir

from fastcmv._compiler.copying import declarations
from fastcmv._compiler.passes import require_assigned
from fastcmv._compiler.stand_ins import Callee, original_of
from fastcmv._numba.compat import definition_of
from fastcmv._numba.lowering import WideLower
from fastcmv._numba.structs import WORD

_WHOLE = (types.Integer, types.Boolean)
_LARGEST_ANGLE = 1e15  # the vector sin, cos and tan are accurate up to here

_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor".split()  # noqa: SIM905
_IN_PLACE = {getattr(operator, f"i{n.rstrip('_')}"): getattr(operator, n) for n in _OPERATORS}
_SAME_AS = _IN_PLACE | {pow: operator.pow, np.power: operator.pow}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, divmod)
_TO_INTEGER = (int, round, math.floor, math.ceil, math.trunc)
_OF_ANGLES = (math.sin, math.cos, math.tan, np.sin, np.cos, np.tan)

# The functions of `math` raise if they make a NaN from numbers, or an infinity from finite ones.
_LOGARITHMS = (math.log, math.log2, math.log10, math.log1p, math.atanh)
_EXPONENTIALS = (math.exp, math.exp2, math.expm1, math.sinh, math.cosh, math.ldexp)
_MAKE_BOTH = (*_LOGARITHMS, math.pow, math.gamma)
_MAKE_NAN = (*_MAKE_BOTH, math.sqrt, math.asin, math.acos, math.acosh, math.fmod)
_MAKE_INFINITY = (*_MAKE_BOTH, *_EXPONENTIALS, math.lgamma)


class Operand(NamedTuple):
    kind: Any
    value: Any  # in LLVM

    @property
    def scalar(self) -> Any:
        """Its kind, or for a pack that of one lane."""
        return getattr(self.kind, "scalar", self.kind)


class Checks:
    """Emits checks. A check of floats takes packs too, and raises if any lane fails."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context = context
        self._builder = builder

    def _raise_if(self, condition: Any, error: type[Exception], message: str) -> None:
        builder = self._builder
        if isinstance(condition.type, ir.VectorType):
            lanes = builder.bitcast(condition, ir.IntType(condition.type.count))
            condition = cgutils.is_not_null(builder, lanes)
        with cgutils.if_unlikely(builder, condition):
            self._context.call_conv.return_user_exc(builder, error, (message,))

    def _cast(self, operand: Operand, kind: Any) -> Any:
        return self._context.cast(self._builder, operand.value, operand.kind, kind)

    def _float(self, operand: Operand) -> Any:
        is_pack = operand.scalar is not operand.kind
        return operand.value if is_pack else self._cast(operand, types.float64)

    def _compare(self, value: Any, relation: str, limit: float) -> Any:
        return self._builder.fcmp_ordered(relation, value, ir.Constant(value.type, limit))

    def _size(self, value: Any) -> Any:
        """The absolute value."""
        lanes = f"v{value.type.count}" if isinstance(value.type, ir.VectorType) else ""
        signature = ir.FunctionType(value.type, [value.type])
        module = self._builder.module
        fabs = cgutils.get_or_insert_function(module, signature, f"llvm.fabs.{lanes}f64")
        return self._builder.call(fabs, [value])

    def _and(self, a: Any, b: Any) -> Any:
        """``a`` may be a condition for each lane of a pack, where ``b`` is one for all."""
        if a.type == b.type:
            return self._builder.and_(a, b)
        return self._builder.select(b, a, ir.Constant(a.type, None))

    # Memory.

    def _shape(self, array: Operand) -> list[Any]:
        fields = self._context.make_array(array.kind)(self._context, self._builder, array.value)
        return cgutils.unpack_tuple(self._builder, fields.shape)

    def index(self, container: Operand, index: Operand) -> None:
        """What Numba's own bounds checks leave out: ``a.flat``, lists, and masks."""
        builder = self._builder
        if isinstance(container.kind, types.Array):
            self._masks(self._shape(container), index)
        elif isinstance(index.kind, _WHOLE):
            flat = isinstance(container.kind, types.NumpyFlatType)
            if not (flat or isinstance(container.kind, types.List)):
                return
            length = Callee(self._context.typing_context, len, [container.kind]).emit(
                self._context, builder, [container.value], [container.kind]
            )
            at = self._cast(index, types.int64)
            lowest = WORD(0) if flat else builder.neg(length)
            outside = builder.or_(
                builder.icmp_signed("<", at, lowest), builder.icmp_signed(">=", at, length)
            )
            message = (
                ".flat takes an index from 0 to size - 1" if flat else "no such item in a list"
            )
            self._raise_if(outside, IndexError, message)

    def _masks(self, lengths: list[Any], index: Operand) -> None:
        indexes = _unpacked(self._builder, index)
        spans = [_axes_taken(each.kind) for each in indexes]
        axis = 0
        for each, span in zip(indexes, spans, strict=True):
            if _is_mask(each.kind):
                for length, wanted in zip(self._shape(each), lengths[axis:], strict=False):
                    differs = self._builder.icmp_signed("!=", length, wanted)
                    self._raise_if(differs, IndexError, "a boolean index has the wrong length")
            axis += len(lengths) - sum(spans) if each.kind == types.ellipsis else span

    def in_place(self, target: Operand, other: Operand) -> None:
        """In ``a += b``, ``b`` must broadcast to the shape of ``a``."""
        builder = self._builder
        wanted = self._shape(target)
        given = self._shape(other)
        wrong = cgutils.true_bit if len(given) > len(wanted) else cgutils.false_bit
        for length, limit in zip(reversed(given), reversed(wanted), strict=False):
            differs = builder.icmp_signed("!=", length, limit)
            differs = builder.and_(differs, builder.icmp_signed("!=", length, WORD(1)))
            wrong = builder.or_(wrong, differs)
        self._raise_if(wrong, ValueError, "an in-place operation has operands of different shapes")

    # Values.

    def operands(self, operation: Any, operands: Sequence[Operand], result: Any) -> None:
        """The checks that come before an operation on numbers, whose result has this kind."""
        if operation is require_assigned:
            assigned, name = operands
            message = f"the local variable '{name.kind.literal_value}' has no value yet"
            unassigned = self._builder.not_(self._cast(assigned, types.boolean))
            self._raise_if(unassigned, UnboundLocalError, message)
        elif not _are_real(operands):
            return
        elif operation in _OF_ANGLES:
            self._angle(operands[0])
        elif operation in _TO_INTEGER or isinstance(operation, types.Integer):
            self.conversion(operands[0], result)
        elif all(isinstance(each.kind, _WHOLE) for each in operands):
            self._integers(operation, operands, result)
        elif operation in _DIVISIONS and all(isinstance(each.scalar, _WHOLE) for each in operands):
            self.divisor(operands[-1])  # of packs

    def _angle(self, angle: Operand) -> None:
        too_large = self._compare(self._size(self._float(angle)), ">", _LARGEST_ANGLE)
        message = "an angle beyond 1e15 is lost to rounding. Has the state blown up?"
        self._raise_if(too_large, ValueError, message)

    def conversion(self, number: Operand, kind: Any) -> None:
        """A number that becomes an integer of this kind must fit it."""
        kind = getattr(kind, "scalar", kind)
        given = types.unliteral(number.scalar)
        if isinstance(kind, types.Integer) and isinstance(given, types.Float | types.Integer):
            if given == kind:
                return
            error = ValueError if isinstance(given, types.Float) else OverflowError
            message = f"cannot convert NaN, infinity or so large a number to an integer ({kind})"
            self._raise_if(self._outside(self._float(number), kind), error, message)

    def _outside(self, value: Any, kind: Any) -> Any:
        """Whether a float is NaN, or beyond the range of an integer kind once it is truncated."""
        above = self._compare(value, ">", float(kind.minval - 1))
        below = self._compare(value, "<", float(kind.maxval + 1))
        return self._builder.not_(self._builder.and_(above, below))

    def _integers(self, operation: Any, operands: Sequence[Operand], result: Any) -> None:
        """Division by zero, shifts out of range, and overflow."""
        builder = self._builder
        first = self._cast(operands[0], types.int64)
        last = self._cast(operands[-1], types.int64)
        if operation in _DIVISIONS:
            self.divisor(operands[-1])
        negative = builder.icmp_signed("<", last, WORD(0))
        if operation in (operator.lshift, operator.rshift):
            wrong = builder.icmp_unsigned(">", last, WORD(63))
            self._raise_if(wrong, ValueError, "a shift must be by 0 to 63 bits")
        if operation is operator.pow:
            infinite = builder.and_(cgutils.is_null(builder, first), negative)
            self._raise_if(infinite, ZeroDivisionError, "0 cannot be raised to a negative power")

        kinds = {types.unliteral(each.kind) for each in operands} - {types.boolean}
        if not isinstance(result, types.Integer) or kinds in ({types.uint64}, set()):
            return  # unsigned words wrap around as NumPy's do
        # A Python integer takes on the kind of a NumPy one, such as uint8, that it meets.
        narrow = [np.dtype(str(kind)) for kind in kinds - {types.int64}]
        dtype = np.result_type(*narrow or [np.dtype(int)])
        kind = types.Integer(dtype.name) if dtype.kind in "iu" else types.int64
        if kind == types.int64 and operation in (operator.add, operator.sub):
            overflows = self._sum_overflows(operation, first, last)
        elif (estimate := self._estimate(operation, operands)) is not None:
            overflows = self._outside(estimate, kind)
        else:
            return
        self._raise_if(overflows, OverflowError, f"an integer overflows {kind}: use floats")

    def _sum_overflows(self, operation: Any, a: Any, b: Any) -> Any:
        """In a form that LLVM can prove false for an index such as ``i + 1``."""
        builder = self._builder
        adds = operation is operator.add
        undo = builder.sub if adds else builder.add
        too_high = builder.icmp_signed(">", a, undo(WORD(types.int64.maxval), b))
        too_low = builder.icmp_signed("<", a, undo(WORD(types.int64.minval), b))
        rises = builder.icmp_signed(">" if adds else "<", b, WORD(0))
        return builder.select(rises, too_high, too_low)

    def _estimate(self, operation: Any, operands: Sequence[Operand]) -> Any:
        """The result in floats, or None if the operation cannot overflow."""
        builder = self._builder
        first, *others = map(self._float, operands)
        arithmetic = {
            operator.add: builder.fadd,
            operator.sub: builder.fsub,
            operator.mul: builder.fmul,
            operator.neg: builder.fneg,
        }
        if operation in arithmetic:
            return arithmetic[operation](first, *others)
        exponent = self._cast(operands[-1], types.int64)
        if operation is operator.lshift:
            return builder.fmul(first, builder.uitofp(builder.shl(WORD(1), exponent), first.type))
        if operation is operator.pow:
            kinds = [types.float64, types.int64]
            power = Callee(self._context.typing_context, operation, kinds)
            return power.emit(self._context, builder, [first, exponent], kinds)
        return None

    def widened(self, number: Operand) -> Operand:
        """An integer as an int64. Anything else stays as it is."""
        if not isinstance(number.kind, types.Integer):
            return number
        return Operand(types.int64, self._cast(number, types.int64))

    def divisor(self, number: Operand) -> None:
        if isinstance(number.kind, _WHOLE):
            zero = cgutils.is_null(self._builder, number.value)
        else:
            zero = self._compare(self._float(number), "==", 0.0)
        self._raise_if(zero, ZeroDivisionError, "division by zero")

    def result(self, function: Any, operands: Sequence[Operand], result: Operand) -> None:
        """The checks that come after a function of ``math``."""
        if not (_are_real([*operands, result]) and function in (*_MAKE_NAN, *_MAKE_INFINITY)):
            return
        builder = self._builder
        given = [self._float(each) for each in operands]
        value = self._float(result)
        if function in _MAKE_NAN:
            invalid = builder.fcmp_unordered("uno", value, value)
            for each in given:
                invalid = self._and(invalid, builder.fcmp_ordered("ord", each, each))
            self._raise_if(invalid, ValueError, f"math domain error in {function.__name__}")
        if function in _MAKE_INFINITY:
            infinite = self._compare(self._size(value), "==", math.inf)
            for each in given:
                infinite = self._and(infinite, self._compare(self._size(each), "<", math.inf))
            if function in _LOGARITHMS:
                self._raise_if(infinite, ValueError, f"math domain error in {function.__name__}")
            else:
                self._raise_if(infinite, OverflowError, f"math range error in {function.__name__}")


def _are_real(operands: Sequence[Operand]) -> bool:
    real = (isinstance(each.scalar, (types.Float, *_WHOLE)) for each in operands)
    return bool(operands) and all(real)


def _is_mask(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.dtype == types.boolean


def _axes_taken(index: Any) -> int:
    return index.ndim if _is_mask(index) else int(index not in (types.none, types.ellipsis))


def _unpacked(builder: Any, operand: Operand) -> list[Operand]:
    """The items of a tuple, or else the operand alone."""
    if not isinstance(operand.kind, types.BaseTuple):
        return [operand]
    return [Operand(k, builder.extract_value(operand.value, i)) for i, k in enumerate(operand.kind)]


class MemoryCheckingLower(WideLower):
    """Checks only what keeps a function inside its arrays."""

    def _operand(self, variable: Any) -> Operand:
        return Operand(self.typeof(variable.name), self.loadvar(variable.name))

    def _operation(self, expression: Any) -> tuple[Any, list[Any]]:
        """The function or operator that the user wrote, and the variables that it is given."""
        if expression.op.endswith("binop"):
            return expression.fn, [expression.lhs, expression.rhs]
        if expression.op == "unary":
            return expression.fn, [expression.value]
        if expression.op != "call":
            return None, []
        callee = self.typeof(expression.func.name)
        if isinstance(callee, types.NumberClass):  # such as np.int32
            return callee.instance_type, expression.args
        if isinstance(callee, types.Function):
            return original_of(callee.typing_key), expression.args
        return None, []

    def _check_index(self, container: Any, index: Any) -> None:
        if index is not None:
            Checks(self.context, self.builder).index(self._operand(container), self._operand(index))

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, numba_ir.SetItem):
            self._check_index(statement.target, statement.index)
        elif isinstance(statement, numba_ir.StaticSetItem):
            self._check_index(statement.target, statement.index_var)
        super().lower_inst(statement)

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        operation, variables = self._operation(expression)
        if expression.op == "getitem":
            self._check_index(expression.value, expression.index)
        elif expression.op == "static_getitem":
            self._check_index(expression.value, expression.index_var)
        elif operation in _IN_PLACE:
            operands = [self._operand(each) for each in variables]
            if all(isinstance(each.kind, types.Array) for each in operands):
                Checks(self.context, self.builder).in_place(*operands)
        return super().lower_expr(kind, expression)


class CheckingLower(MemoryCheckingLower):
    """Checks values too."""

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, numba_ir.SetItem | numba_ir.StaticSetItem):
            item = getattr(self.typeof(statement.target.name), "dtype", None)
            Checks(self.context, self.builder).conversion(self._operand(statement.value), item)
        super().lower_inst(statement)

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        operation, variables = self._operation(expression)
        if operation is None:
            return super().lower_expr(kind, expression)
        operation = _SAME_AS.get(operation, operation)
        checks = Checks(self.context, self.builder)
        operands = [self._operand(each) for each in variables]
        if expression.op == "call" and expression.vararg:
            operands += _unpacked(self.builder, self._operand(expression.vararg))
        if any(map(self._is_numpys_int64, variables)):  # beside which no integer stays narrow
            operands = [checks.widened(each) for each in operands]
        checks.operands(operation, operands, kind)
        if operation in _DIVISIONS and _are_real(operands):
            jitted = declarations(self.func_ir.func_id.func).checks_division
            if jitted or self._are_pythons(variables):
                checks.divisor(operands[-1])
        elif operation is operator.pow and self._are_pythons(variables):
            operation = math.pow
        value = super().lower_expr(kind, expression)
        checks.result(operation, operands, Operand(kind, value))
        return value

    @functools.cached_property
    def _sources(self) -> dict[str, list[Any]]:
        """All that is assigned to each variable."""
        sources = collections.defaultdict(list)
        for block in self.func_ir.blocks.values():
            for assignment in block.find_insts(numba_ir.Assign):
                sources[assignment.target.name].append(assignment.value)
        return sources

    def _is_numpys_int64(self, variable: Any) -> bool:
        """Whether it is an item of an array of them."""
        source = definition_of(self.func_ir, variable)
        is_item = getattr(source, "op", "").endswith("getitem")
        of_array = is_item and isinstance(self.typeof(source.value.name), types.Array)
        return of_array and self.typeof(variable.name) == types.int64

    def _are_pythons(self, variables: Sequence[Any]) -> bool:
        """Whether in plain Python they would all be ints or floats, and none of them NumPy's."""
        pending = [each.name for each in variables]
        seen = set(pending)
        while pending:
            for source in self._sources[pending.pop()]:
                inputs = self._deciding_inputs(source)
                if inputs is None:
                    return False
                names = {each.name for each in inputs} - seen
                pending += names
                seen |= names
        return True

    def _deciding_inputs(self, source: Any) -> list[Any] | None:
        """The variables that must be Python's numbers for this value to be. None if it never is."""
        if isinstance(source, numba_ir.Var):
            return [source]
        if isinstance(source, numba_ir.Const | numba_ir.Global | numba_ir.FreeVar):
            return [] if type(source.value) in (int, float) else None
        operation, variables = self._operation(source) if hasattr(source, "op") else (None, [])
        module = getattr(operation, "__module__", None)
        if module == "math" or operation in (float, int, len):
            return []
        keeps_type = module == "_operator" or operation in (abs, min, max, pow)
        return variables if keeps_type and variables else None
