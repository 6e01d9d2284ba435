"""The CPU back end: vector kernels that llvmlite compiles."""
