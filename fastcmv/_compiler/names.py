"""``m``, ``p`` and ``c``: values by name, in Python and in compiled code."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

from numba import types
from numba.extending import overload


class Names(tuple[Any, ...]):
    """Read as ``p.theta``, or as ``p["lambda"]`` where the name is no identifier.

    Numba takes it for a named tuple. ``collections.namedtuple`` would paste names into source code.
    """

    _fields: ClassVar[tuple[str, ...]]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else super().__getitem__(key)


_CLASSES: dict[tuple[str, ...], type[Names]] = {}


@functools.cache
def names_class(fields: tuple[str, ...]) -> type[Names]:
    readers = {
        name: property(operator.itemgetter(position))
        for position, name in enumerate(fields)
        if not name.startswith(("__", "_asdict"))
    }
    # Threads that miss the cache together must still get one class.
    return _CLASSES.setdefault(fields, type("Names", (Names,), {**readers, "_fields": fields}))


def vector_class(size: int) -> type[Names]:
    """For a vector passed as a tuple, which the compiler can then tell from other tuples."""
    return names_class(tuple(f"_{i}" for i in range(size)))


def is_vector(kind: Any) -> bool:
    return isinstance(kind, types.BaseNamedTuple) and kind.instance_class is vector_class(len(kind))


def by_name(values: Mapping[str, Any]) -> Any:
    return names_class(tuple(values))(values.values())


@overload(operator.getitem, prefer_literal=True, jit_options={"forceinline": True})
def _read_by_text(names: Any, key: Any) -> Any:
    ours = issubclass(getattr(names, "instance_class", object), Names)
    if ours and isinstance(key, types.StringLiteral) and key.literal_value in names.fields:
        position = names.fields.index(key.literal_value)

        def read(names: Any, key: Any) -> Any:
            return names[position]

        return read
    return None
