"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

import lazy_loader

# A user's function that is loaded from Numba's cache looks up no name here, but its machine code
# needs the symbol that this module registers.
import fastcmv._numba.threads  # noqa: F401

# The names are in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
