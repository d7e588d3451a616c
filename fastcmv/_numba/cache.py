"""A disk cache that many processes may fill at once.

Numba's own numbers a function's variants in a shared index. Two processes that save different
variants together pick the same number, and one variant then loads the other's code.
"""

import contextlib
import hashlib
import pickle
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile

# These change the machine code, but not Numba's key.
_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


class _FileForEachKey(IndexDataCacheFile):
    def _name(self, key: Any) -> str:
        versions = [library.__version__ for library in (numba, llvmlite, np)]
        settings = [getattr(numba.config, name) for name in _SETTINGS]
        text = repr((key, self._source_stamp, versions, settings))
        return self._data_name(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]))

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next start its time
            self._save_data(self._name(key), (key, data))

    def load(self, key: Any) -> Any:
        try:
            saved_key, data = self._load_data(self._name(key))
        except (OSError, EOFError, pickle.UnpicklingError):  # missing or cut short
            return None
        return data if saved_key == key else None


def cache_on_disk(dispatcher: Any) -> None:
    """Leaves the dispatcher uncached if no folder is writable."""
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = cache = FunctionCache(dispatcher.py_func)
        cache._cache_file.__class__ = _FileForEachKey
