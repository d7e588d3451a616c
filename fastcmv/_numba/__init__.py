"""What the package asks of Numba and LLVM: options, the cache, structs, threads and intrinsics."""
