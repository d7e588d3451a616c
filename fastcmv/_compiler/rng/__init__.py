"""``rng`` in a user's function.

    calls     turns a draw into a call of a cached kernel, for one particle or for 64
    shapes    repeats a draw for ``size=``, and for arguments that are vectors
    methods   has NumPy's methods, and the rules for their arguments

The laws themselves are in `_kernels/draws`, so no model compiles them again.
"""
