"""How compiled code reaches the kernels that draw.

A draw is a call of a small LLVM function of one particle, which names a *vector variant* of itself
for 64. Where LLVM vectorises the loop over particles it calls the variant, with a mask of those
that took this branch. Code for packs calls the variant itself. All give the same numbers.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastcmv._compiler.packs.kinds import FLOATS, VECTOR, Pack, repeated
from fastcmv._compiler.stand_ins import REAL
from fastcmv._kernels.draws.batch import NOTES, REMEMBERED, ROOM, WIDTH, Batch, draw_one, refuse
from fastcmv._numba.compat import add_string_attribute
from fastcmv._numba.lowering import set_loop_width
from fastcmv._numba.procedures import address_of
from fastcmv._numba.structs import (
    WORD,
    Struct,
    borrow_array,
    emit_struct,
    load_field,
    store_field,
)

_DOUBLE = ir.DoubleType()
_WORDS = ir.VectorType(WORD, WIDTH)
_MASK = ir.VectorType(ir.IntType(1), WIDTH)
_BATCH = Batch._numba_type_
_ARRAYS = {
    "a": (ROOM,),
    "b": (ROOM,),
    "out": (ROOM,),
    "notes": (REMEMBERED, NOTES),
    "ahead": (REMEMBERED, WIDTH),
}


class Draws(Struct):
    """``rng``, for one particle."""

    batch: int  # the address of a Batch. LLVM vectorises no call that takes a pointer
    lane: int
    count: int  # of its draws so far
    lenient: bool  # a bad argument is replaced by a good one


class PackDraws(Draws):
    """``rng``, for the 64 particles from ``lane`` on."""


def example_draws() -> Draws:
    """For a call from Python on made-up values, which need not suit the laws."""
    arrays = {k: np.zeros(shape, str(_BATCH.fields[k].dtype)) for k, shape in _ARRAYS.items()}
    batch = Batch(lanes=1, **arrays)
    rng = Draws(batch=batch._address, lenient=True)
    rng._held["owner"] = batch
    return rng


class Fields:
    """Emits reads and writes of a Struct's fields, as ``fields[name]``."""

    def __init__(self, context: Any, builder: Any, kind: Any, pointer: Any) -> None:
        self._struct = (context, builder, kind, pointer)
        self.pointer = pointer

    def __getitem__(self, name: str) -> Any:
        return load_field(*self._struct, name)

    def __setitem__(self, name: str, value: Any) -> None:
        store_field(*self._struct, name, value)

    def data(self, name: str) -> Any:
        context, builder, kind, _ = self._struct
        return context.make_array(kind.fields[name])(context, builder, self[name]).data


def emit_batch(context: Any, builder: Any, refusal: Any) -> Fields:
    """Emit a Batch with its arrays on the stack. ``refusal`` points to two words."""
    batch = Fields(context, builder, _BATCH, emit_struct(builder, _BATCH))
    for name, shape in _ARRAYS.items():
        kind = _BATCH.fields[name]
        size = int(np.prod(shape))
        data = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), size)
        data.align = 64
        if name != "ahead":  # the longest, and never read before it is written
            cgutils.memset(builder, data, WORD(8 * size), 0)
        batch[name] = borrow_array(context, builder, kind, data, [*map(WORD, shape)])
    batch["refusal"] = borrow_array(context, builder, _BATCH.fields["refusal"], refusal, [WORD(2)])
    return batch


def _call_kernel(context: Any, builder: Any, kernel: Any, kinds: Any, values: Any) -> None:
    """Emit a call by address. These kernels never raise."""
    convention = context.call_conv
    function_type = convention.get_function_type(types.none, kinds)
    function = builder.inttoptr(WORD(address_of(kernel, *kinds)), function_type.as_pointer())
    convention.call_function(builder, function, types.none, kinds, values)


class Law:
    """A kernel of a Batch that reads so many ``arguments``, and the functions that call it."""

    by_symbol: dict[str, "Law"] = {}  # noqa: RUF012

    def __init__(self, kernel: Any, arguments: int) -> None:
        self._kernel = kernel
        self._rows = "ab"[:arguments]
        self._symbol = f"fastcmv.draw.{kernel.py_func.__name__}"
        self._vector_symbol = f"{self._symbol}.vector"
        self.by_symbol[self._symbol] = self
        self._number = len(self.by_symbol)

    def emit(self, context: Any, builder: Any, kind: Any, rng: Any, arguments: Any) -> Any:
        """Emit the particle's next draw. ``arguments`` are pairs of a value and its kind."""
        fields = Fields(context, builder, kind, rng)
        number = fields["count"]
        fields["count"] = builder.add(number, WORD(1))
        values = [context.cast(builder, *each, drawn_kind(kind)) for each in arguments]
        if drawn_kind(kind) == FLOATS:
            function = self.for_many(context, builder.module)
            values = [repeated(builder, number, WIDTH), *values, _MASK([1] * WIDTH)]
        else:
            function = self._for_one(context, builder.module)
            values = [number, *values]
        return builder.call(function, [fields["batch"], fields["lane"], *values])

    def _begin(self, context: Any, module: Any, name: str, signature: Any) -> tuple[Any, Fields]:
        function = ir.Function(module, signature, name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        pointer = builder.inttoptr(function.args[0], WORD.as_pointer())
        return builder, Fields(context, builder, _BATCH, pointer)

    def _for_one(self, context: Any, module: Any) -> Any:
        """``draw(batch, lane, number, *arguments)``"""
        if self._symbol in module.globals:
            return module.globals[self._symbol]
        signature = ir.FunctionType(_DOUBLE, [WORD] * 3 + [_DOUBLE] * len(self._rows))
        builder, batch = self._begin(context, module, self._symbol, signature)
        # Masked, for 64 lanes. The batch is uniform, the lane linear, and the rest are vectors.
        shape = f"M{WIDTH}ulv{'v' * len(self._rows)}"
        variant = f"_ZGV_LLVM_{shape}_{self._symbol}({self._vector_symbol})"
        add_string_attribute(builder.function, "vector-function-abi-variant", variant)

        procedure = context.get_value_type(_BATCH.fields["law"])
        batch["law"] = procedure([address_of(self._kernel, _BATCH), 0])
        batch["law_number"] = WORD(self._number)
        kinds = (_BATCH, types.int64, types.int64, types.float64, types.float64)
        values = [batch.pointer, *builder.function.args[1:], _DOUBLE(0), _DOUBLE(0)]
        _call_kernel(context, builder, draw_one, kinds, values[: len(kinds)])
        builder.ret(builder.load(batch.data("out")))
        return builder.function

    def for_many(self, context: Any, module: Any) -> Any:
        """``draws(batch, first lane, numbers, *arguments, mask)``

        Particles that took different branches may have made different numbers of draws, so it calls
        the kernel once for each number that it finds.
        """
        if self._vector_symbol in module.globals:
            return module.globals[self._vector_symbol]
        parameters = [WORD, WORD, _WORDS, *[VECTOR] * len(self._rows), _MASK]
        signature = ir.FunctionType(VECTOR, parameters)
        builder, batch = self._begin(context, module, self._vector_symbol, signature)
        add_string_attribute(builder.function, "prefer-vector-width", "512")
        _, first, numbers, *arguments, mask = builder.function.args
        entry = builder.block
        draw, done = (builder.append_basic_block() for _ in range(2))
        wanted = builder.bitcast(mask, WORD)
        builder.cbranch(cgutils.is_null(builder, wanted), done, draw)

        builder.position_at_end(draw)
        waiting = builder.phi(WORD)
        earlier = builder.phi(VECTOR)
        number = builder.extract_element(numbers, builder.cttz(waiting, cgutils.true_bit))
        same = builder.icmp_signed("==", numbers, repeated(builder, number, WIDTH))
        same = builder.select(mask, same, _MASK(None))  # the other lanes may be undefined
        batch["number"] = number
        batch["wanted"] = builder.bitcast(same, WORD)
        drawn = builder.select(same, self._fill(context, builder, batch, first, arguments), earlier)
        rest = builder.and_(waiting, builder.not_(builder.bitcast(same, WORD)))
        builder.cbranch(cgutils.is_null(builder, rest), done, draw)
        last = builder.block

        builder.position_at_end(done)
        result = builder.phi(VECTOR)
        for phi, at_entry, after_draw in [
            (waiting, wanted, rest),
            (earlier, VECTOR(None), drawn),
            (result, VECTOR(None), drawn),
        ]:
            phi.add_incoming(at_entry, entry)
            phi.add_incoming(after_draw, last)
        builder.ret(result)
        return builder.function

    def _fill(self, context: Any, builder: Any, batch: Fields, first: Any, arguments: Any) -> Any:
        """Emit the call of the kernel. A pack's unused lanes repeat its last particle's draw."""
        for row, values in zip(self._rows, arguments, strict=True):
            builder.store(values, builder.bitcast(batch.data(row), VECTOR.as_pointer()), align=8)
        live = builder.sub(batch["lanes"], first)
        size = builder.select(builder.icmp_signed("<", live, WORD(WIDTH)), live, WORD(WIDTH))
        batch["first"] = first
        batch["size"] = size
        _call_kernel(context, builder, self._kernel, (_BATCH,), [batch.pointer])
        out = batch.data("out")
        drawn = builder.load(builder.bitcast(out, VECTOR.as_pointer()), align=8)
        last = builder.load(builder.gep(out, [builder.sub(size, WORD(1))]))
        is_live = builder.icmp_signed("<", _WORDS([*range(WIDTH)]), repeated(builder, size, WIDTH))
        return builder.select(is_live, drawn, repeated(builder, last, WIDTH))


def vectorise_draws(context: Any, back_branch: Any, symbols: list[str]) -> None:
    """Have a loop take 64 particles a turn, if there are draws among the symbols that it calls."""
    laws = [*filter(None, map(Law.by_symbol.get, symbols))]
    for law in laws:
        # Nothing calls it yet, and with this linkage LLVM keeps it all the same.
        law.for_many(context, back_branch.module).linkage = "weak_odr"
    if laws:
        set_loop_width(back_branch, WIDTH)


def drawn_kind(rng: Any) -> Any:
    return FLOATS if rng == PackDraws._numba_type_ else types.float64


def drawing(kernel: Any, arguments: int = 0) -> Any:
    """``draw(rng, *arguments)``, for arguments that are known to be valid."""
    law = Law(kernel, arguments)

    @intrinsic
    def draw(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            rng, *values = cgutils.unpack_tuple(builder, given[0])
            return law.emit(context, builder, kinds[0], rng, zip(values, kinds[1:], strict=True))

        return drawn_kind(kinds[0])(types.StarArgTuple.from_types(kinds)), generate

    return draw


# Bad arguments.

_REFUSAL = Law(refuse, 2)
_RULES: list[str] = []


class DrawError(ValueError):
    """A bad argument. A vector loop can raise only constants, so its value is noted apart."""

    @staticmethod
    def explain(refusal: Any) -> str:
        """Put in words what the kernel `refuse` noted."""
        value = repr(float(refusal.view(np.float64)[1])).removesuffix(".0")
        return f"{_RULES[refusal[0]]}, but got {value}"


class Domain(NamedTuple):
    """The values that an argument may have. NaN is never among them."""

    words: str
    low: float
    high: float
    whole: bool = False

    def emit_test(self, builder: Any, value: Any) -> Any:
        inside = builder.and_(
            builder.fcmp_ordered(">=", value, _constant(value, self.low)),
            builder.fcmp_ordered("<=", value, _constant(value, self.high)),
        )
        if not self.whole:
            return inside
        name = f"llvm.floor.{f'v{WIDTH}' if value.type == VECTOR else ''}f64"
        signature = ir.FunctionType(value.type, [value.type])
        floor = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.and_(inside, builder.fcmp_ordered("==", builder.call(floor, [value]), value))


def _constant(like: Any, number: float) -> Any:
    return ir.Constant(like.type, float(number))


def rule(method: str, argument: str, domain: Domain) -> Any:
    """``check(rng, value)``, which gives the value as a float or raises.

    ``check(rng, value, shown)`` reports another number than the one that it tests.
    """
    message = f"rng.{method} needs {argument} {domain.words}"
    number = len(_RULES)
    _RULES.append(message)

    @intrinsic
    def check(_: Any, *kinds: Any) -> Any:
        if not all(isinstance(kind, (*REAL, Pack)) for kind in kinds[1:]):
            return None
        real = FLOATS if isinstance(kinds[1], Pack) else types.float64

        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            rng, *values = cgutils.unpack_tuple(builder, given[0])
            value = context.cast(builder, values[0], kinds[1], real)
            shown = context.cast(builder, values[-1], kinds[-1], real)
            bad = builder.not_(domain.emit_test(builder, value))
            if real == FLOATS:
                bad = builder.bitcast(bad, WORD)
                lowest = builder.cttz(builder.or_(bad, WORD(-(2**63))), cgutils.true_bit)
                shown = builder.extract_element(shown, lowest)
                bad = cgutils.is_not_null(builder, bad)
            lenient = Fields(context, builder, kinds[0], rng)["lenient"]
            with cgutils.if_unlikely(builder, builder.and_(bad, builder.not_(lenient))):
                noted = [(shown, types.float64), (_DOUBLE(number), types.float64)]
                _REFUSAL.emit(context, builder, kinds[0], rng, noted)
                context.call_conv.return_user_exc(builder, DrawError, (message,))
            good = _constant(value, min(max(1, domain.low), domain.high))
            return builder.select(builder.and_(bad, lenient), good, value)

        return real(types.StarArgTuple.from_types(kinds)), generate

    return check
