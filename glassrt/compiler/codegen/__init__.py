"""Writes kernel source: indices, loads, stores and the ops' scalar expressions."""
