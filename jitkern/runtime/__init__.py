"""Compiling, caching and launching kernels. Nothing here knows a kernel family."""
