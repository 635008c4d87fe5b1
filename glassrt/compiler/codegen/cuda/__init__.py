"""Writes the generated parts of CUDA C++ kernels."""
