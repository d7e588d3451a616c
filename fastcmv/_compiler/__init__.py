"""From users' plain Python functions to vector loops over a tile of particles.

A function passes through the files in this order:

    function    is checked when the model is built, and `copying` copies all that it reads
    vectorize   is rewritten by `passes`, so that its maths and operators call the `stand_ins`
    checks      gains the exceptions that Python would raise
    binding     is compiled for the arguments of one run, which `frame` locates
    hoisting    is relieved of its `invariants`, which are the same for every particle
    loops       is inlined into a loop over particles, whose code `emitter` writes
    packs       or, where such a loop would not vectorise, is compiled for 64 particles at once
    rng         and its draws call kernels that serve 64 particles at once

A *tile* is a block of particles with one row for each component, and a *lane* is one particle's
column of it. Throughout, a *kind* is a Numba type.
"""
