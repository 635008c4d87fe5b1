"""Compiles candidate kernels and times them, in worker processes."""
