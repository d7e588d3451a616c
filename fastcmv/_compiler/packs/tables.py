"""Look-ups in an array that all particles share, by an index that each has for itself."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastcmv._compiler.packs.arrays import empty_of
from fastcmv._compiler.packs.kinds import FLOATS, WHOLES, holds_packs, is_whole
from fastcmv._compiler.packs.lifting import Lifted, pack_jit
from fastcmv._numba.jit import INLINE

_ITEMS = {types.float64: FLOATS, types.int64: WHOLES}
_BY_AXES = {
    1: pack_jit(lambda table, i: table[int(i)]),
    2: pack_jit(lambda table, i, j: table[int(i), int(j)]),
}


@intrinsic
def _look_up(typing: Any, *kinds: Any) -> Any:
    """``_look_up(table, *indexes)``, with one index for each axis."""
    each = Lifted(typing, _BY_AXES[kinds[0].ndim], list(kinds))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return each.emit(context, builder, cgutils.unpack_tuple(builder, arguments[0]))

    return _ITEMS[kinds[0].dtype](types.StarArgTuple.from_types(kinds)), generate


@overload(operator.getitem, jit_options=INLINE, strict=False)
def _choose_look_up(table: Any, index: Any) -> Any:
    if not (isinstance(table, types.Array) and table.dtype in _ITEMS and holds_packs(index)):
        return None
    empty = empty_of(_ITEMS[table.dtype])

    def row(table: Any, index: Any) -> Any:
        out = empty(table.shape[1])
        for j in range(len(out)):
            out[j] = _look_up(table, index, j)
        return out

    if index == WHOLES:
        return {1: lambda table, index: _look_up(table, index), 2: row}.get(table.ndim)
    is_pair = isinstance(index, types.BaseTuple) and len(index) == table.ndim == 2
    if is_pair and all(map(is_whole, index)):
        return lambda table, index: _look_up(table, index[0], index[1])
    return None
