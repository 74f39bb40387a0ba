"""SIMD vectors for Numba, as portable LLVM code."""
