"""Finds where an engine differs from its model."""
