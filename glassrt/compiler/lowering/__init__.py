"""Turns a schedule into a plan: buffers, steps, the chosen kernels and the arena."""
