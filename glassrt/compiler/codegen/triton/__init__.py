"""Writes Triton kernels."""
