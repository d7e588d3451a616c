"""A second way to vectorise: compile a function with each number standing for 64 particles.

LLVM cannot vectorise across particles a function that loops over components or builds arrays. On
*packs* such a function runs once for 64 particles. One that uses what is not defined here fails to
type, and is compiled for single particles instead. For a branch on the state, see `branches`.
"""
