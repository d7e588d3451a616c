"""Ready models. Each is an `fc.Model` that also knows its exact answer."""

import lazy_loader

# The names are in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
