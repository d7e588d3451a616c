"""Compiled, model-free building blocks.

The functions exported here check their arguments. Each is callable from Python, where it uses
Numba's threads, and from ``@njit`` code, where it is serial. They are imported on first use.
"""

import lazy_loader

# The names are in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
