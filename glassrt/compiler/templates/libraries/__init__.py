"""Calls of cuBLASLt and cuDNN, as candidates for a template's group."""
