"""The JIT options and the names that kernels are cached under, in one place."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from fastcmv._numba.compat import RedirectingDispatcher, cached_dispatcher, reference_counting
from fastcmv._numba.lowering import wide_compiler

if numba.config.DISABLE_JIT:
    raise ImportError("fastcmv runs only as compiled code: unset NUMBA_DISABLE_JIT")

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (fastcmv[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# Kernels reach users' functions by address. Of the compiler, they contain only the Frame's layout.
_NEVER_CACHED = re.compile(r"fastcmv\._compiler\.(?!frame)")

# Each option is explicit, or a user's caller would impose its own. "nnan", "ninf" and "nsz" stay
# off: with them LLVM deletes the checks that find a diverged particle.
OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "boundscheck": False,
    "forceinline": False,
    "nogil": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": wide_compiler(0),
    **reference_counting(True),
}
# For `overload`, whose implementations take their other options from the caller.
INLINE = {"forceinline": True, "fastmath": OPTIONS["fastmath"], "error_model": "numpy"}


@functools.cache
def _source(module: str) -> str | None:
    """The text of one of the package's modules, or None if there is no such module."""
    path = _ROOT.joinpath(*module.split("."))
    files = (path.with_suffix(".py"), path / "__init__.py")
    return next((file.read_text("utf-8") for file in files if file.is_file()), None)


@functools.cache
def _imports(module: str) -> set[str]:
    """The package's modules that a module imports at its top, and that may shape its kernels."""
    imported = {
        f"{parent}.{name}" if _source(f"{parent}.{name}") else parent
        for parent, names in _IMPORT.findall(_source(module) or "")
        for name in re.findall(r"\w+", names)
    }
    return {name for name in imported if not _NEVER_CACHED.match(name)}


@functools.cache
def _fingerprint(module: str) -> str:
    """A hash of a module and of all that it imports from the package, however indirectly."""
    modules = {module, __name__}
    while found := set().union(*map(_imports, modules)) - modules:
        modules |= found
    text = "".join(_source(name) or "" for name in sorted(modules))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class _Kernel(RedirectingDispatcher):
    """Compiled callers get a copy without the wrapper for Python, which is slow to compile."""

    @functools.cached_property
    def callee(self) -> Any:
        source = self.py_func
        function = FunctionType(
            source.__code__, source.__globals__, None, source.__defaults__, source.__closure__
        )
        function.__qualname__ = f"{source.__qualname__}_bare"
        return cached_dispatcher(function, self.options | {"no_cpython_wrapper": True})


def kernel(
    function: Callable[..., Any] | None = None,
    *,
    allocates: bool = False,
    sums: bool = False,
    interleave: int = 0,
    **options: Any,
) -> Any:
    """Compile on first use, and cache on disk where a folder is writable.

    A kernel counts no references unless it ``allocates``, so views cost nothing and threads share
    no counter. Such a kernel cannot return an array.
    ``sums`` lets LLVM reorder additions, which a reduction needs in order to vectorise.
    ``interleave`` is the number of vectors that its loops take at a turn, if LLVM's is too few.
    """
    if function is None:
        options |= {"allocates": allocates, "sums": sums, "interleave": interleave}
        return functools.partial(kernel, **options)
    fastmath = OPTIONS["fastmath"] | ({"reassoc"} if sums else set())
    own = {"fastmath": fastmath, "pipeline_class": wide_compiler(interleave)}
    options = OPTIONS | own | reference_counting(allocates) | options
    # Numba's cache key sees neither the options nor edits in other files.
    function.__qualname__ += f"_{_fingerprint(function.__module__)}"
    dispatcher = cached_dispatcher(function, options)
    dispatcher.__class__ = _Kernel
    dispatcher.options = options
    return dispatcher


inlined = kernel(forceinline=True)
"""A kernel small enough to become part of its caller's vector loop."""

viewing = kernel(forceinline=True, allocates=True)
"""An inlined kernel that returns a view of a Struct's array, which has no count to keep."""
