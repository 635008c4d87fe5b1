"""Runs steps one at a time, in a worker process, between guards. See docs/debugging.md."""
